//go:build !race

package rpc

import (
	"context"
	"runtime"
	"testing"
	"unsafe"
)

//go:noinline
func useStack() {
	var frame [1 << 10]byte
	runtime.KeepAlive(&frame)
}

func TestCallAllocatesItsStackBeforeTheHandler(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		s.HandleFunc("stays", func(context.Context, []byte) ([]byte, error) {
			var local byte
			before := uintptr(unsafe.Pointer(&local))
			useStack()
			if uintptr(unsafe.Pointer(&local)) != before {
				return nil, Errorf(Internal, "the stack was moved")
			}
			return nil, nil
		})
		// Each of these has a goroutine of its own. The collector may shrink the stack of a few.
		c := s.client(t, nil)
		var err error
		for range firstDebt {
			_, err = c.Call(patient(t), "stays", nil)
			if err == nil {
				return
			}
		}
		t.Error(err)
	})
}
