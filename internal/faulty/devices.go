package faulty

import "github.com/sluice-rdma/sluice/internal/verbs"

// Devices are modelled on five families of cards, from their user-space providers.
// Where a family's own limit is too high to matter, the model's is lower. The
// interface has one SGE for each work request, so that limit needs no model.
var Devices = map[string]Profile{
	"mlx5": card(Profile{
		InlineLimit: 256, GarbageInErrors: true, NoFlush: true,
	}, verbs.ExactWindows, false),
	"irdma": card(Profile{
		InlineLimit: 48, ReadDepthLimit: 1, PostAfterError: Vanishes, NoFlush: true,
	}, verbs.NoWindows, true),
	"bnxt_re": card(Profile{
		InlineLimit: 96, QueueDepthLimit: 7, LowersDepth: true, PostAfterError: Fails, GarbageInErrors: true,
	}, verbs.NoWindows, false),
	"erdma": card(Profile{
		InlineLimit: 96, CQDepthLimit: 12, PostAfterError: Fails, StaleAfterDestroy: true,
	}, verbs.NoWindows, true),
	"cxgb4": card(Profile{
		InlineLimit: NoInline, ReadDepthLimit: 1, PostAfterError: Fails, StaleAfterDestroy: true, GarbageInErrors: true,
	}, verbs.NoWindows, true),
}

func card(p Profile, windows verbs.WindowSupport, iwarp bool) Profile {
	p.CopiesViews = true
	p.EditLimits = func(l *verbs.Limits) {
		l.InlineSize, l.Pins, l.ReadCopies, l.QuietSends = min(l.InlineSize, 256), true, false, false
		l.Windows, l.IWARP = min(l.Windows, windows), l.IWARP || iwarp
	}
	return p
}
