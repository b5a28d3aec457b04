// Package rcqp runs one reliable-connected queue pair and its completion queue:
// frames under credit control, READ, waiting for completions, and teardown.
//
// One lock guards a QP and the User above it. Unless a method says otherwise,
// the caller holds it.
package rcqp

import (
	"sync"
	"sync/atomic"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A User is the layer above a QP. It is called with the lock held, on whichever
// goroutine makes progress, and must not block.
type User interface {
	// Arrived reports a frame, whose payload Peek will return in its turn. An
	// error ends the connection.
	Arrived(flags Flags, window uint32, size int) error
	// Window returns the value for the header of a frame that is about to go.
	Window(whisper bool) uint32
	// Pump sends what is due, as far as Send allows. It reports whether anything
	// is left that must go without a further call from the application.
	Pump() (backlog bool)
	// Spill consumes every payload, so that the receives can be posted again.
	// Unless it is forced, it may leave them to a reader that is about to run.
	Spill(force bool)
	// Failed reports the end of the connection. No call follows it.
	Failed(err error)
}

// A QP is one end of a connection.
type QP struct {
	number uint64
	ep     verbs.Endpoint
	dev    verbs.Device
	limits verbs.Limits
	pool   *pool.Pool
	// outcome gets the first event, which ends the handshake.
	outcome chan verbs.Event
	// destroyed is closed when the device has let go of everything.
	destroyed chan struct{}

	// knocks counts those who want mu, which a spinner holds until they ask.
	knocks atomic.Int32
	// mu guards all the fields below.
	mu   sync.Mutex
	qp   verbs.QP
	user User
	// lost is why the connection broke. Receives that came before are still taken.
	lost        error
	onlyFlushed bool
	// err is set once, and hands qp over to the teardown.
	err     error
	credits credits
	rx      receiver
	tx      sender
	watch   watcher
	reads   reader
	// reserved holds the small buffers, which are all that a connection needs.
	reserved    pool.Buffer
	trimPending bool
	answered    bool
	counters    Counters
	completions [16]verbs.Completion
}

var lastNumber atomic.Uint64

// Counters count what a QP has done.
type Counters struct {
	FramesSent, FramesReceived uint64
	// Posts and Polls are calls to the provider.
	Posts, Polls, EmptyPolls, Completions uint64
	Arms, Parks, Yields                   uint64
	// CreditStalls counts the times that a frame had to wait for a credit.
	CreditStalls uint64
	BytesPulled  uint64
	// These count the frames that no CPU has copied.
	SentInPlace, Detached uint64
	// RegisteredBytes is the pool's memory that the QP holds now.
	RegisteredBytes int64
}

// Counters returns the counts so far.
func (q *QP) Counters() Counters {
	c := q.counters
	if q.err == nil {
		c.RegisteredBytes = int64(len(q.reserved.Bytes()) + (q.rx.large.count+q.tx.large.count)*LargeSize)
	}
	return c
}

// Endpoint returns the endpoint, for its addresses and device. It needs no lock.
func (q *QP) Endpoint() verbs.Endpoint { return q.ep }

// Pool returns the pool that the QP uses. It needs no lock.
func (q *QP) Pool() *pool.Pool { return q.pool }

// Outcome gets the event that ends the handshake. It needs no lock.
func (q *QP) Outcome() <-chan verbs.Event { return q.outcome }

// Peer is what the other end said in the handshake.
type Peer struct {
	RecvDepth            int
	SmallSize, LargeSize int
	ReadDepth            int
}

// Start hands the QP to its user. The dialer sends first, as iWARP requires.
func (q *QP) Start(user User, peer Peer, dialer bool) {
	q.user = user
	q.credits = newCredits(len(q.rx.slots), peer.RecvDepth)
	q.tx.peerSmall, q.tx.peerLarge = min(peer.SmallSize, LargeSize), min(peer.LargeSize, LargeSize)
	q.tx.muted, q.tx.greet = !dialer, dialer || q.limits.IWARP
	if dialer && q.limits.IWARP {
		q.tx.unheard = true
		q.greetAgainAfter(firstGreetingPause)
	}
	q.reads.depth = min(q.reads.depth, peer.ReadDepth)
	q.reads.free = q.reads.depth
	if q.lost != nil {
		q.drainAndFail()
		return
	}
	q.Pump()
	q.settle()
}

// Poll takes one batch of completions, sends what that allows, and reports
// whether anything happened.
func (q *QP) Poll() bool {
	if q.err != nil {
		return false
	}
	q.watch.unsettled = false
	busy := q.take()
	switch {
	case q.err != nil:
	case q.lost != nil:
		q.drainAndFail()
	case busy:
		q.Pump()
	case len(q.rx.reposts) > 0:
		q.post()
	}
	return busy || q.err != nil
}

func (q *QP) take() bool {
	q.counters.Polls++
	n, busy, err := q.qp.Poll(q.completions[:])
	if q.counters.Completions += uint64(n); !busy {
		q.counters.EmptyPolls++
	}
	for i := 0; i < n && q.err == nil; i++ {
		c := &q.completions[i]
		if c.ID == receiveID {
			q.received(c)
		} else {
			q.sent(c)
		}
	}
	if err != nil {
		q.lose(err)
	}
	return busy
}

// Pump sends what the user and the credit rule want sent, in one post.
func (q *QP) Pump() {
	if q.err != nil {
		return
	}
	q.watch.backlog = q.user.Pump()
	if q.reads.queue.Len() > 0 {
		q.startTransfers()
	}
	if q.owesFrame() {
		q.sendOwn()
	}
	q.Flush()
	if q.lost != nil && q.err == nil {
		q.drainAndFail()
	}
}

// Flush posts the frames that Send has added, which frees their payloads.
func (q *QP) Flush() {
	if len(q.tx.batch) > 0 {
		q.post()
	}
}

// post posts the receives before the frames that announce them.
func (q *QP) post() {
	if q.lost == nil {
		q.counters.Posts++
		if err := q.qp.Post(q.rx.reposts, q.tx.batch); err != nil {
			q.lose(err)
			q.watch.unsettled = true
		} else {
			q.rx.outstanding += len(q.rx.reposts)
		}
	}
	clear(q.tx.batch) // or an idle connection would keep its caller's last body alive
	q.rx.reposts, q.tx.batch = q.rx.reposts[:0], q.tx.batch[:0]
}

// Completions implements verbs.Handler, and takes the lock.
func (q *QP) Completions() {
	q.Lock()
	defer q.Unlock()
	q.watch.armed = false
	if q.watch.parked > 0 && q.crowded() {
		q.watch.spin = spinPolicy{}
	}
	if q.user != nil && q.err == nil && !q.watch.spinning && !q.watch.swept {
		q.serve()
	}
}

// Event implements verbs.Handler, and takes the lock.
func (q *QP) Event(ev verbs.Event) {
	q.Lock()
	defer q.Unlock()
	if !q.answered {
		q.answered = true
		q.outcome <- ev
	}
	if ev.Kind == verbs.Established {
		return
	}
	q.lose(ev.Err)
	if q.user != nil && q.err == nil {
		q.drainAndFail()
	}
}

// lose keeps the first cause, because the flushes after it say nothing.
func (q *QP) lose(cause error) {
	if q.lost == nil || q.onlyFlushed {
		q.lost, q.onlyFlushed = cause, false
	}
}

// drainAndFail takes the frames that arrived before the loss, since neither
// events nor send completions are ordered against them.
func (q *QP) drainAndFail() {
	const enough = 4 * MaxDepth
	for range enough {
		if q.err != nil || !q.take() {
			break
		}
	}
	q.Fail(Reset(q.lost))
}

// Err returns why the connection ended, or nil.
func (q *QP) Err() error { return q.err }
