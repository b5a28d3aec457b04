package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A trial is one check of a device, on connections of its own, since many end theirs.
// The end whose device is checked plays the subject, and the other the witness.
//
// Two releases may play against each other, so a trial whose messages change needs a new name.
type trial struct {
	name             string
	conns            int
	subject, witness role
	// once says that the trial judges both ends together.
	once bool
}

type role func(context.Context, *player) error

var trials = []trial{
	{name: "mtu", conns: 1, subject: sendLarge, witness: receiveLarge},
	{name: "inline", conns: 1, subject: sendInline, witness: receiveInline},
	{name: "key range", conns: 1, subject: offerBeyondRange, witness: readOffers},
	{name: "key revoked", conns: 1, subject: offerRevoked, witness: readOffers},
	{name: "key reused", conns: 1, subject: offerRebound, witness: readOffers},
	{name: "key confined", conns: 2, subject: offerToAnother, witness: readOffers},
	{name: "slow verbs", conns: 1, subject: timeVerbs, witness: standBy},
	{name: "class", conns: 1, subject: judgeClass, witness: standBy, once: true},
}

// A player is one end of a trial.
type player struct {
	conns []*bareConn
	outcome
}

// An outcome is what one end found.
type outcome struct {
	Detail  string
	Warning bool
	Timings []timing
	Error   string
	// Lost says that Error may only be the effect of the other end's.
	Lost bool
}

func (o *outcome) say(format string, args ...any) { o.Detail = fmt.Sprintf(format, args...) }

func (o *outcome) warn(format string, args ...any) {
	o.say(format, args...)
	o.Warning = true
}

// end notes err. A failure disconnects, so that the other end does not wait in vain.
func (p *player) end(err error) {
	if err == nil {
		return
	}
	p.Error, p.Lost = err.Error(), errors.Is(err, errLost)
	for _, c := range p.conns {
		c.ep.Disconnect()
	}
}

func (t trial) role(subject bool) role {
	if subject {
		return t.subject
	}
	return t.witness
}

// verdict joins what the two ends found.
func verdict(subject, witness outcome) (status, string) {
	switch {
	case subject.Error != "" && (!subject.Lost || witness.Error == ""):
		return failed, subject.Error
	case witness.Error != "":
		return failed, witness.Error
	case subject.Warning:
		return warning, subject.Detail
	}
	return good, subject.Detail
}

func standBy(context.Context, *player) error { return nil }

// pattern returns bytes that both ends can compute.
func pattern(seed byte, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func (c *bareConn) expect(ctx context.Context, want []byte) error {
	got, err := c.receive(ctx)
	if err == nil && !bytes.Equal(got, want) {
		return errCorrupt
	}
	return err
}

// goOn is the answer of a witness that is content.
var goOn = []byte("ok")

func sendLarge(ctx context.Context, p *player) error {
	c := p.conns[0]
	values := fmt.Sprintf("MTU %d here and %d at the other end", c.own.MTU, c.peer.MTU)
	err := c.send(ctx, pattern(0, bareMessage))
	if err == nil {
		err = c.expect(ctx, goOn)
	}
	switch {
	case err != nil:
		return largeFailed(c.own, c.peer, err)
	case c.own.MTU != c.peer.MTU && !c.own.InfiniBand && !c.own.IWARP:
		p.warn("%s; RoCE takes the dialer's, so the end with the larger one cannot dial the other; give both interfaces the same MTU", values)
	default:
		p.say("%s; a message of %d KiB arrived intact", values, bareMessage>>10)
	}
	return nil
}

func largeFailed(from, to endFacts, err error) error {
	return fmt.Errorf("small messages pass from MTU %d to MTU %d, and one of %d KiB does not (%w); give both interfaces and every switch port the same MTU",
		from.MTU, to.MTU, bareMessage>>10, err)
}

func receiveLarge(ctx context.Context, p *player) error {
	c := p.conns[0]
	if err := c.expect(ctx, pattern(0, bareMessage)); err != nil {
		return largeFailed(c.peer, c.own, err)
	}
	return c.send(ctx, goOn)
}

// inlineMessages are of the sizes at the edges of what was granted.
func inlineMessages(granted int) (messages [][]byte) {
	for i, size := range [bareSends]int{granted, granted, 1, granted/2 + 1} {
		messages = append(messages, pattern(byte(i), size))
	}
	return messages
}

// postInline sends inlineMessages, and returns whether they arrived intact.
func postInline(ctx context.Context, c *bareConn, overwrite bool) (intact bool, err error) {
	for i, message := range inlineMessages(c.own.Inline) {
		source := c.buffer(sendID)[i*bareInline:][:len(message)]
		copy(source, message)
		if err := c.start(verbs.SendWR{Op: verbs.OpSendInline, Buf: source, Region: c.buffers}); err != nil {
			return false, err
		}
		if overwrite {
			clear(source)
		}
	}
	for range bareSends {
		if err := c.finish(ctx, verbs.OpSendInline); err != nil {
			return false, err
		}
	}
	err = c.hear(ctx, &intact)
	return intact, err
}

// sendInline first leaves the source alone, as the library does. Then it overwrites the
// source at once, which shows whether the device really takes the bytes during the post.
func sendInline(ctx context.Context, p *player) error {
	c := p.conns[0]
	if c.own.Inline == 0 {
		p.say("none granted, so small messages are fetched from memory as large ones are")
		return nil
	}
	for _, overwrite := range [...]bool{false, true} {
		switch intact, err := postInline(ctx, c, overwrite); {
		case err != nil:
			return fmt.Errorf("%d bytes were granted, but an inline send failed: %w", c.own.Inline, err)
		case intact:
			p.say("%d bytes granted; they arrived intact, also with the source overwritten at once", c.own.Inline)
		case overwrite:
			p.warn("%d bytes granted, but the device fetches them after the post; Sluice allows for that, and gains nothing from inline sends", c.own.Inline)
		default:
			return fmt.Errorf("inline sends: %w", errCorrupt)
		}
	}
	return nil
}

func receiveInline(ctx context.Context, p *player) error {
	c := p.conns[0]
	switch {
	case c.peer.Inline == 0:
		return nil
	case c.peer.Inline < 0 || c.peer.Inline > bareInline:
		return fmt.Errorf("the peer claims %d inline bytes", c.peer.Inline)
	}
	for range 2 {
		intact := true
		for _, want := range inlineMessages(c.peer.Inline) {
			got, err := c.receive(ctx)
			if err != nil {
				return err
			}
			intact = intact && bytes.Equal(got, want)
		}
		if err := c.tell(ctx, intact); err != nil {
			return err
		}
	}
	return nil
}

// judgeClass is played by the dialer.
func judgeClass(_ context.Context, p *player) error {
	own, peer := p.conns[0].own, p.conns[0].peer
	text := fmt.Sprintf("%s at the dialer and %s at the listener", describeClass(own.Class), describeClass(peer.Class))
	link := cmp.Or(own.Interface, "INTERFACE")
	switch {
	case own.InfiniBand:
		p.say("%s; the subnet manager turns the dialer's into a service level, which \"saquery -p\" shows", text)
		return nil
	case own.IWARP:
		text += "; each end sends with its own"
	default:
		text += "; RoCE uses the dialer's in both directions"
	}
	if own.Class != peer.Class {
		text += "; set the same SLUICE_RDMA_TOS on both hosts"
	}
	command := fmt.Sprintf("ethtool -S %s | grep -iE 'pri|tc'", link)
	switch {
	case own.Software && own.IWARP:
		command = fmt.Sprintf("tcpdump -nvi %s -c 20 tcp", link)
	case own.Software:
		command = fmt.Sprintf("tcpdump -nvi %s -c 20 udp port 4791", link)
	}
	p.say("%s; software cannot see the wire, so during \"sluice perf\" run: %s", text, command)
	p.Warning = own.Class != peer.Class
	return nil
}

func describeClass(class uint8) string {
	if class == 0 {
		return "no class"
	}
	return fmt.Sprintf("class %d (DSCP %d, tos %#x)", class, class>>2, class)
}
