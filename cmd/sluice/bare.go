package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// The queues are small enough for any device. There are no credits, so an end sends at
// most bareRecvs messages before it waits for an answer.
const (
	bareSends     = 4
	bareRecvs     = 6
	bareMessage   = 64 << 10
	bareInline    = 256
	barePollPause = 100 * time.Microsecond
	// sendID marks all work of the send queue. A receive's ID is the number of its buffer.
	sendID = bareRecvs
)

// A bareConn is a queue pair with none of Sluice's protocol on it. Checks use one
// because the library never does what they must, such as READ with a revoked key.
// One goroutine drives it.
type bareConn struct {
	ep        verbs.Endpoint
	qp        verbs.QP
	limits    verbs.Limits
	events    chan verbs.Event
	own, peer endFacts

	// buffers holds the receives, and after them the one buffer for sending.
	buffers *verbs.Region
	// close frees these.
	regions []*verbs.Region
	windows []*verbs.Window

	inbox     [][]byte
	completed []verbs.Status // of send-queue work that has not been awaited
	lost      error
}

// endFacts is the first message from each end.
type endFacts struct {
	Dialer            bool
	MTU               int
	InfiniBand, IWARP bool
	Software          bool
	Inline            int
	Class             uint8
	Interface         string
}

// errLost marks a failure whose cause may be at the other end.
var errLost = errors.New("the connection ended")

func newBareConn(ep verbs.Endpoint) *bareConn {
	return &bareConn{ep: ep, limits: ep.Device().Limits(), events: make(chan verbs.Event, 4)}
}

// Completions implements verbs.Handler. The CQ is never armed.
func (c *bareConn) Completions() {}

// Event implements verbs.Handler. Only the first few matter.
func (c *bareConn) Event(ev verbs.Event) {
	select {
	case c.events <- ev:
	default:
	}
}

// establish makes the queues, and calls greet, which is the endpoint's Connect or Accept.
func (c *bareConn) establish(ctx context.Context, greet func(verbs.ConnParams) error, private []byte) error {
	if err := c.createQueues(); err != nil {
		return err
	}
	if err := greet(verbs.ConnParams{Private: private, ReadDepth: min(1, c.limits.MaxReadDepth)}); err != nil {
		return err
	}
	select {
	case ev := <-c.events:
		if ev.Err != nil {
			return fmt.Errorf("%w in its handshake: %w", errLost, ev.Err)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("no answer to the handshake: %w", ctx.Err())
	}
}

func (c *bareConn) createQueues() (err error) {
	c.buffers, err = c.register(make([]byte, (bareRecvs+1)*bareMessage), verbs.LocalWrite)
	if err != nil {
		return err
	}
	if _, err := c.ep.CreateCQ(bareSends + bareRecvs); err != nil {
		return err
	}
	// No device says what it will grant, so step down as a link does.
	for _, inline := range [...]int{bareInline, 128, 96, 80, 48, 0} {
		want := verbs.Caps{SendDepth: bareSends, RecvDepth: bareRecvs, InlineSize: min(inline, c.limits.InlineSize)}
		var got verbs.Caps
		c.qp, got, err = c.ep.CreateQP(want, c)
		if err == nil {
			c.own.Inline = min(want.InlineSize, got.InlineSize)
			break
		}
	}
	for id := uint64(0); id < bareRecvs && err == nil; id++ {
		err = c.postRecv(id)
	}
	return err
}

// introduce exchanges endFacts. The dialer speaks first, as iWARP requires.
func (c *bareConn) introduce(ctx context.Context, h host, dialer bool) error {
	port, err := c.ep.Port()
	if err != nil {
		return err
	}
	c.own = endFacts{
		Dialer: dialer, MTU: port.MTU, InfiniBand: port.InfiniBand, IWARP: c.limits.IWARP,
		Software: c.limits.KernelDriven, Inline: c.own.Inline,
		Class: h.trafficClass(port), Interface: h.interfaceOf(c.ep.LocalAddr().Addr()),
	}
	if dialer {
		return c.ask(ctx, c.own, &c.peer)
	}
	if err := c.hear(ctx, &c.peer); err != nil {
		return err
	}
	return c.tell(ctx, c.own)
}

func (c *bareConn) buffer(id uint64) []byte { return c.buffers.Mem[id*bareMessage:][:bareMessage] }

func (c *bareConn) postRecv(id uint64) error {
	return c.qp.Post([]verbs.RecvWR{{ID: id, Buf: c.buffer(id), Region: c.buffers}}, nil)
}

func (c *bareConn) register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	region, err := c.ep.Device().Register(mem, access)
	if err != nil {
		return nil, fmt.Errorf("registering %d KiB: %w", len(mem)>>10, err)
	}
	c.regions = append(c.regions, region)
	return region, nil
}

func (c *bareConn) lose(cause error) {
	if c.lost == nil && cause != nil {
		c.lost = fmt.Errorf("%w: %w", errLost, cause)
	}
}

// poll takes in what has completed, and reports whether there may be more.
func (c *bareConn) poll() (busy bool) {
	select {
	case ev := <-c.events:
		c.lose(ev.Err)
	default:
	}
	var out [bareSends + bareRecvs]verbs.Completion
	n, busy, err := c.qp.Poll(out[:])
	for _, done := range out[:n] {
		switch {
		case done.ID == sendID:
			c.completed = append(c.completed, done.Status)
		case done.Status != verbs.Success:
			c.lose(errors.New(done.Status.String()))
		default:
			if len(c.inbox) == bareRecvs {
				c.lose(errors.New("the peer sent more than any check does"))
				return false
			}
			c.inbox = append(c.inbox, bytes.Clone(c.buffer(done.ID)[:done.Size]))
			c.lose(c.postRecv(done.ID))
		}
	}
	c.lose(err)
	return busy && err == nil
}

// await polls until ready. It reports the end of the connection only from an empty CQ,
// because an event can overtake completions.
func (c *bareConn) await(ctx context.Context, ready func() bool) error {
	for {
		busy := c.poll()
		switch {
		case ready():
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("nothing came in time: %w", ctx.Err())
		case busy:
		case c.lost != nil:
			return c.lost
		default:
			time.Sleep(barePollPause)
		}
	}
}

// start posts wr, whose completion finish waits for.
func (c *bareConn) start(wr verbs.SendWR) error {
	wr.ID, wr.Signal = sendID, true
	return c.qp.Post(nil, []verbs.SendWR{wr})
}

// A workError is a completion that failed.
type workError struct {
	status verbs.Status
	op     verbs.Op
}

func (e workError) Error() string { return e.status.String() + ": " + e.status.LikelyCause(e.op) }

func (e workError) Is(target error) bool { return target == errLost && e.status == verbs.Flushed }

func (c *bareConn) finish(ctx context.Context, op verbs.Op) error {
	if err := c.await(ctx, func() bool { return len(c.completed) > 0 }); err != nil {
		return err
	}
	status := c.completed[0]
	c.completed = c.completed[1:]
	if status != verbs.Success {
		return workError{status, op}
	}
	return nil
}

func (c *bareConn) do(ctx context.Context, wr verbs.SendWR) error {
	if err := c.start(wr); err != nil {
		return err
	}
	return c.finish(ctx, wr.Op)
}

// send never goes inline, so that a device with that fault fails only that check.
func (c *bareConn) send(ctx context.Context, message []byte) error {
	buf := c.buffer(sendID)
	return c.do(ctx, verbs.SendWR{Op: verbs.OpSend, Buf: buf[:copy(buf, message)], Region: c.buffers})
}

func (c *bareConn) receive(ctx context.Context) ([]byte, error) {
	if err := c.await(ctx, func() bool { return len(c.inbox) > 0 }); err != nil {
		return nil, err
	}
	message := c.inbox[0]
	c.inbox = c.inbox[1:]
	return message, nil
}

func (c *bareConn) tell(ctx context.Context, v any) error {
	message, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return c.send(ctx, message)
}

func (c *bareConn) hear(ctx context.Context, v any) error {
	message, err := c.receive(ctx)
	if err != nil {
		return err
	}
	return json.Unmarshal(message, v)
}

func (c *bareConn) ask(ctx context.Context, question, answer any) error {
	if err := c.tell(ctx, question); err != nil {
		return err
	}
	return c.hear(ctx, answer)
}

// close frees everything, and returns how long disconnecting and destroying the queues took.
func (c *bareConn) close() (took time.Duration, err error) {
	for _, w := range c.windows {
		err = errors.Join(err, c.qp.CloseWindow(w))
	}
	start := time.Now()
	c.ep.Disconnect()
	err = errors.Join(err, c.ep.Destroy())
	took = time.Since(start)
	for _, region := range c.regions {
		if err == nil {
			err = c.ep.Device().Deregister(region)
		}
		if err != nil {
			pool.Quarantine(region.Mem)
		}
	}
	return took, err
}
