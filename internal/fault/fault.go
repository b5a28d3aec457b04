// Package fault lets a copy of the program's memory fail, as the kernel's does with EFAULT. A
// mapped file that has shrunk, or whose disk has failed, would otherwise kill the process.
package fault

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/bulk"
)

// Err is the error of such a copy.
var Err = fmt.Errorf("%w: the memory cannot be reached; if it is a mapped file, that may have shrunk, or its disk failed", syscall.EFAULT)

// Arm makes a fault of this goroutine a panic. Use it as in
//
//	defer fault.Catch(&err, fault.Arm())
func Arm() (before bool) { return debug.SetPanicOnFault(true) }

// Disarm undoes Arm.
func Disarm(before bool) { debug.SetPanicOnFault(before) }

// Confirm goes on with a panic that was no fault.
func Confirm(recovered any) {
	if _, faulted := recovered.(interface{ Addr() uintptr }); !faulted {
		panic(recovered)
	}
}

// Catch undoes Arm, and turns such a panic into Err.
func Catch(err *error, before bool) {
	Disarm(before)
	if p := recover(); p != nil {
		Confirm(p)
		*err = Err
	}
}

// Try is the built-in copy, and reports false for a fault. It spares the usual case the call of recover.
func Try(dst, src []byte) (passed bool) {
	before := Arm()
	defer func() {
		Disarm(before)
		if !passed {
			Confirm(recover())
		}
	}()
	copy(dst, src)
	return true
}

// Copy is bulk.Copy. After an error, any part of dst may have changed.
func Copy(dst, src []byte) (n int, err error) {
	defer Catch(&err, Arm())
	return bulk.Copy(dst, src), nil
}

// Gather fills dst from the start of bufs, which have enough.
func Gather(dst []byte, bufs [][]byte) (err error) {
	defer Catch(&err, Arm())
	for i := 0; len(dst) > 0; i++ {
		dst = dst[bulk.Copy(dst, bufs[i]):]
	}
	return nil
}

// Check reads a byte of each page, for a caller that could not take back what it has begun to send.
func Check(b []byte) (err error) {
	defer Catch(&err, Arm())
	const page = 4 << 10
	var sum byte
	for i := 0; i < len(b); i += page {
		sum += b[i]
	}
	if len(b) > 0 {
		sum += b[len(b)-1]
	}
	runtime.KeepAlive(sum)
	return nil
}
