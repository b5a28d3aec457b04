//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"cmp"
	"reflect"
	"runtime"
	"syscall"
	"unsafe"
)

// A frame is one call of a C function whose arguments are integers or pointers. Each build has an
// invoke, which makes the call of a frame on the heap and returns errno, from the same thread.
//
// If the function returns an int of 0, invoke goes on to the frame at next, so that two calls leave
// Go only once. The first frame gets the last result.
type frame struct {
	function uintptr
	args     arguments
	next     uintptr
	result   uintptr
}

type arguments [5]uintptr

// address is for C's memory, and for Go's heap while something else keeps the object alive.
func address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// onHeap keeps an object off the stack, which may move after its address has been taken.
func onHeap[T any](p *T) *T {
	_ = reflect.ValueOf(p).Pointer()
	return p
}

// pointer is for an address that C has returned.
func pointer[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// A function is for the calls that are slow anyway, since its methods allocate.
type function struct {
	name    string
	address uintptr
}

// call takes integers, pointers and nil.
func (f function) call(args ...any) (result uintptr, errno int32) {
	c := onHeap(&frame{function: f.address})
	for i, arg := range args {
		switch v := reflect.ValueOf(arg); {
		case v.CanInt():
			c.args[i] = uintptr(v.Int())
		case v.CanUint():
			c.args[i] = uintptr(v.Uint())
		case arg != nil:
			c.args[i] = v.Pointer() // as in onHeap
		}
	}
	errno = invoke(c)
	runtime.KeepAlive(args)
	return c.result, errno
}

// failure turns a function's int into an errno, or 0. Providers fail with an errno, a negated
// errno, or -1 with errno set.
func failure(result uintptr, errno int32) syscall.Errno {
	code := int32(result)
	if code == -1 {
		return cmp.Or(syscall.Errno(errno), syscall.EIO)
	}
	return syscall.Errno(max(code, -code))
}

// try is for a function that returns 0 for success. It repeats a call that a signal interrupts, as
// any does whose handler a C library has installed without SA_RESTART.
func (f function) try(args ...any) syscall.Errno {
	for {
		if errno := failure(f.call(args...)); errno != syscall.EINTR {
			return errno
		}
	}
}

// do is try, with an error that names the function.
func (f function) do(args ...any) error {
	if errno := f.try(args...); errno != 0 {
		return callError(f.name, errno)
	}
	return nil
}

// create is do for a function that fails with NULL.
func create[T any](f function, args ...any) (*T, error) {
	for {
		result, errno := f.call(args...)
		if result != 0 {
			return pointer[T](result), nil
		}
		if syscall.Errno(errno) != syscall.EINTR {
			return nil, callError(f.name, cmp.Or(syscall.Errno(errno), syscall.EIO))
		}
	}
}
