package link

// A stream's last bytes are out of this process once the peer's device has acknowledged
// them. The peer's process need not run for that, but it must have given the credits.

// Reserve holds a credit back for the end of the stream, and reports false if the peer's
// queue is too short for that.
func (l *Link) Reserve() bool { return l.credits.reserve() }

// Capacity returns how many bytes the credits in hand could carry after Finish.
func (l *Link) Capacity() int {
	spare := int(l.credits.available()) - 1 // the last is for rule 2
	switch {
	case spare <= 0:
		return 0
	case l.nextIsLarge():
		return l.tx.peerLarge - HeaderSize + (spare-1)*(l.tx.peerSmall-HeaderSize)
	}
	return spare * (l.tx.peerSmall - HeaderSize)
}

// Finish notes that the stream has its last bytes, and frees the reserve for them. If this
// end reads no more either, they may take the very last credit.
func (l *Link) Finish(closed bool) {
	l.tx.finishing, l.credits.floor = true, 1
	if closed {
		l.credits.floor = 0
	}
}

// Delivered reports whether every frame so far has left this process for good. It comes to
// hold only after Finish, or with the credits used up.
func (l *Link) Delivered() bool { return l.shared != nil || l.tx.slots.free == l.tx.slots.depth }
