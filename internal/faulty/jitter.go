package faulty

import (
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A jitter belongs to one QP, whose caller serialises it.
type jitter struct {
	random *rand.Rand
	held   fifo.Queue[verbs.Completion]
	late   fifo.Queue[lateRead]
}

type lateRead struct {
	wr  verbs.SendWR
	due time.Time
}

// delay starts a READ or a WRITE up to two milliseconds late, and lets SENDs overtake it. On a card
// only a message that goes by TCP can overtake a WRITE.
func (j *jitter) delay(wr verbs.SendWR, e *Endpoint) {
	d := time.Duration(j.random.IntN(2000)) * time.Microsecond
	j.late.Push(lateRead{wr, time.Now().Add(d)})
	time.AfterFunc(d, func() {
		if h := e.handler.Load(); h != nil {
			(*h).Completions()
		}
	})
}

func newJitter(seed uint64) *jitter {
	if seed == 0 {
		return nil
	}
	return &jitter{random: rand.New(rand.NewPCG(seed, 0))}
}

// poll never reports an empty CQ while it holds a completion.
func (j *jitter) poll(qp verbs.QP, out []verbs.Completion) (n int, busy bool, err error) {
	for j.late.Len() > 0 && !time.Now().Before(j.late.At(0).due) {
		if err := qp.Post(nil, []verbs.SendWR{j.late.Pop().wr}); err != nil {
			return 0, false, err
		}
	}
	out = out[:1+j.random.IntN(len(out))]
	polled, busy, err := qp.Poll(out)
	for _, c := range out[:polled] {
		if c.ID == recvNumber {
			out[n] = c
			n++
		} else {
			j.held.Push(c)
		}
	}
	if n == 0 || j.random.IntN(8) == 0 {
		for ; n < len(out) && j.held.Len() > 0; n++ {
			out[n] = j.held.Pop()
		}
	}
	return n, busy, err
}

// pause gives a completion time to arrive just before the CQ is armed.
func (j *jitter) pause() {
	if j.random.IntN(4) == 0 {
		for start := time.Now(); time.Since(start) < 200*time.Microsecond; {
			runtime.Gosched()
		}
	}
}
