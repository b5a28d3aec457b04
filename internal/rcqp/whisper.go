package rcqp

// A whisper is an empty frame that does not wake the peer, which finds it at its
// next poll. It is a sign of life at no system call.
//
// Neither end may come to wait for the other because of one. So it goes only while
// both have credits to spare, and the first payload that arrives after it is
// answered with an ordinary frame, in case the peer has not seen the credits.

// minWhisperDepth leaves a peer room for its own signals.
const minWhisperDepth = 8

// Whispers reports whether the device has them, so that polling may find one.
func (q *QP) Whispers() bool { return q.limits.QuietSends }

// Whisper sends one, if that is safe.
func (q *QP) Whisper() {
	after := q.credits
	after.spend()
	if !q.Whispers() || len(q.rx.slots) < minWhisperDepth || after.returnExpected() || q.rx.held > 0 || q.owesFrame() {
		return
	}
	q.tx.whispering = true
	q.Send(0, nil)
	q.tx.whispering = false
	q.Flush()
}
