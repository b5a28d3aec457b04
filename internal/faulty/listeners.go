package faulty

// Restore brings back the device that Remove took away.
func (p *Provider) Restore() { p.removed.Store(false) }
