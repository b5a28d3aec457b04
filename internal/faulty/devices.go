package faulty

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Devices are modelled on six families of cards, from their user-space providers.
// Where a family's own limit is too high to matter, the model's is lower. The
// interface has one SGE for each work request, so that limit needs no model.
var Devices = map[string]Profile{
	"mlx5": card(Profile{
		InlineLimit: 256, GarbageInErrors: true, NoFlush: true,
	}, verbs.ExactWindows, false),
	"irdma": card(Profile{
		InlineLimit: 48, ReadDepthLimit: 1, PostAfterError: Vanishes, NoFlush: true,
	}, verbs.NoWindows, true),
	// bnxt_re claims windows and cannot allocate one, which the provider finds out.
	"bnxt_re": card(Profile{
		InlineLimit: 96, QueueDepthLimit: 7, LowersDepth: true, PostAfterError: Fails, GarbageInErrors: true,
	}, verbs.NoWindows, false),
	"erdma": card(Profile{
		InlineLimit: 96, CQDepthLimit: 12, PostAfterError: Fails, StaleAfterDestroy: true,
	}, verbs.NoWindows, true),
	"cxgb4": card(Profile{
		InlineLimit: NoInline, ReadDepthLimit: 1, PostAfterError: Fails, StaleAfterDestroy: true, GarbageInErrors: true,
	}, verbs.NoWindows, true),
	"mana": card(Profile{
		InlineLimit: 256, IgnoresInline: true, PostAfterError: Fails,
	}, verbs.NoWindows, false),
}

// cardCosts are mlx5's, for want of others. The message of Linux commit dd1b913fb0d0 times
// 100,000 regions through the driver's key cache and through firmware. The first gives the
// cost of a region, and the difference that of the firmware command that a window or a
// queue takes.
var cardCosts = map[string]time.Duration{
	"Register": 50 * time.Microsecond, "Deregister": 40 * time.Microsecond,
	"NewWindow": 230 * time.Microsecond, "CloseWindow": 160 * time.Microsecond,
	"CreateCQ": 230 * time.Microsecond, "CreateQP": 230 * time.Microsecond,
	"Connect": 3 * 230 * time.Microsecond, "Accept": 3 * 230 * time.Microsecond, "Destroy": 2 * 160 * time.Microsecond,
}

func card(p Profile, windows verbs.WindowSupport, iwarp bool) Profile {
	p.Costs = cardCosts
	p.EditLimits = func(l *verbs.Limits) {
		l.InlineSize, l.Pins, l.QueueBytes = min(l.InlineSize, 256), true, 24<<10
		l.Windows, l.IWARP = min(l.Windows, windows), l.IWARP || iwarp
		l.Invalidates = l.Invalidates && l.Windows != verbs.NoWindows
	}
	return p
}
