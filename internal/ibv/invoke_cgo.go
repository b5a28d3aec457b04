//go:build linux && cgo

package ibv

/*
#cgo LDFLAGS: -ldl -lpthread
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>

struct frame {
	uintptr_t (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
	uintptr_t args[5];
	struct frame *next;
	uintptr_t result;
};

// It takes the address as a number, because cgo searches the Go heap for every pointer that is passed.
static int invoke(uintptr_t address) {
	struct frame *first = (void *)address, *f = first;
	do {
		errno = 0;
		first->result = f->function(f->args[0], f->args[1], f->args[2], f->args[3], f->args[4]);
	} while (!(int)first->result && (f = f->next));
	return errno;
}
*/
import "C"

import "unsafe"

func invoke(f *frame) (errno int32) {
	return int32(C.invoke(C.uintptr_t(uintptr(unsafe.Pointer(f)))))
}

func globalSymbol(name string) uintptr {
	return uintptr(C.dlsym(C.RTLD_DEFAULT, (*C.char)(unsafe.Pointer(cString(name)))))
}
