//go:build !linux

package desk

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/wire"
)

var errUnsupported = fmt.Errorf("%w: shared memory needs Linux", errors.ErrUnsupported)

// Neither a Desk nor a Call can be had on this system.
type (
	Desk struct{ Slot uint8 }
	Call struct{ UID, PID, Slot int }
)

func Open(wire.Role, uint16, func(*Call, Request)) (*Desk, error) { return nil, errUnsupported }
func Admit() error                                                { return errUnsupported }
func Mapped(uid int) int                                          { return uid }

func Dial(wire.Role, uint16, int, int) (*Call, error) { return nil, ErrNobody }

func (*Call) Close()                                       {}
func (*Desk) Close()                                       {}
func (*Call) Ask(context.Context, Request) (Answer, error) { return Answer{}, errUnsupported }
func (*Call) Reply(Answer)                                 {}
func (*Call) Ring(bool) (path.Path, error)                 { return nil, errUnsupported }
