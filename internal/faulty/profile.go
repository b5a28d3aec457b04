// Package faulty wraps a provider so that it has the limits and the faults of
// real devices, which neither softqp nor the kernel's software RDMA has. Only tests
// import it.
package faulty

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Profile says how a device differs from the one that is wrapped. The zero
// value changes nothing, and a limit of zero is no limit.
type Profile struct {
	// InlineLimit is the inline size above which CreateQP gives EINVAL, or
	// NoInline. As on hardware, Limits does not show it.
	InlineLimit int
	// IgnoresInline grants inline room, and then treats an inline send as any other.
	IgnoresInline bool
	// QueueDepthLimit is the depth above which CreateQP gives EINVAL. Limits does
	// not show it.
	QueueDepthLimit int
	// LowersDepth makes CreateQP grant QueueDepthLimit instead of failing.
	LowersDepth bool
	// CQDepthLimit is the most that CreateCQ grants. Limits does not show it.
	CQDepthLimit int
	// ReadDepthLimit is the depth above which Connect and Accept give EINVAL.
	// Limits shows it.
	ReadDepthLimit int
	// JitterSeed, if not zero, seeds timing that the verbs allow and that quiet
	// machines rarely show: short polls, send completions held behind receives, a
	// pause between the last poll and arming, READs and WRITEs that land late, and data that
	// comes before Established.
	JitterSeed uint64

	// Costs is how long each slow verb takes, by the name that FailStep knows it by.
	Costs map[string]time.Duration

	// PostAfterError is the fate of work that is posted to a QP in the error state.
	PostAfterError Fate
	// NoFlush loses the completions of the work that a failed QP holds.
	NoFlush bool
	// GarbageInErrors fills the undefined fields of failed completions.
	GarbageInErrors bool
	// StaleAfterDestroy delivers a completion event and a fatal one after Destroy.
	StaleAfterDestroy bool

	// OnPost is shown the send queue's part of each post. Calls for different QPs may overlap.
	OnPost func([]verbs.SendWR)

	// EditLimits changes what the device says of itself. It then refuses the windows
	// that it lacks and, as iWARP, a READ whose target is not remotely writable.
	EditLimits func(*verbs.Limits)
	// EditPort changes what each port says of itself.
	EditPort func(*verbs.PortInfo)

	// SickDevices are listed before the real ones.
	SickDevices []SickDevice
	// ListingHangs blocks Devices until Provider.Release.
	ListingHangs bool
	// OpeningHangs blocks Resolve and Bind until Provider.Release, whatever the
	// context says.
	OpeningHangs bool
}

// A Fate is what becomes of a work request.
type Fate uint8

// The kinds of Fate.
const (
	Flushes Fate = iota
	Fails
	Vanishes
)

// NoInline is the InlineLimit of a device that cannot send inline.
const NoInline = -1

// A SickDevice is one that cannot be queried.
type SickDevice struct {
	Name string
	// Hangs blocks Query until Provider.Release. With or without it, Query ends
	// with EBUSY.
	Hangs bool
}

func (p *Profile) limits(l verbs.Limits) verbs.Limits {
	l.MaxReadDepth = lower(l.MaxReadDepth, p.ReadDepthLimit)
	if p.EditLimits != nil {
		p.EditLimits(&l)
	}
	return l
}

func (p *Profile) port(port verbs.PortInfo) verbs.PortInfo {
	if p.EditPort != nil {
		p.EditPort(&port)
	}
	return port
}

// caps returns c within the limits.
func (p *Profile) caps(c verbs.Caps) verbs.Caps {
	return verbs.Caps{
		SendDepth:  lower(c.SendDepth, p.QueueDepthLimit),
		RecvDepth:  lower(c.RecvDepth, p.QueueDepthLimit),
		InlineSize: lower(c.InlineSize, p.InlineLimit),
	}
}

func lower(n, limit int) int {
	if limit == 0 {
		return n
	}
	return min(n, max(limit, 0))
}
