//go:build linux && !cgo && sluice_purego && (amd64 || arm64)

package ibv

import (
	"unsafe"

	"github.com/ebitengine/purego"
)

// purego links the C library, and gives Go's threads what C needs. Its own calls allocate and lose
// errno, so invoke enters the runtime as they do, with a stub in assembly.

//go:linkname cgocall runtime.cgocall
//go:noescape
func cgocall(function uintptr, arg unsafe.Pointer) int32

var (
	// stub is the address of the code that does what invoke_cgo.go does in C. The assembler sets it.
	stub uintptr
	// errnoLocation is the function that finds the thread's errno.
	errnoLocation = globalSymbol("__errno_location") //nolint:unused // the stub calls it
)

func invoke(f *frame) (errno int32) { return cgocall(stub, unsafe.Pointer(f)) }

func globalSymbol(name string) uintptr {
	found, _ := purego.Dlsym(purego.RTLD_DEFAULT, name)
	return found
}
