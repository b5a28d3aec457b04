//go:build linux && amd64

package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"reflect"
	"runtime"
	"strings"
	"syscall"
)

// A thread is stopped under ptrace. It runs this same binary, so its addresses are ours.
type thread struct {
	id   int
	regs syscall.PtraceRegs
}

// await waits for the stop that follows a request, which has returned err.
func (t *thread) await(err error) error {
	if err != nil {
		return err
	}
	_, err = syscall.Wait4(t.id, nil, syscall.WALL, nil)
	return cmp.Or(err, syscall.PtraceGetRegs(t.id, &t.regs))
}

func (t *thread) step() error { return t.await(syscall.PtraceSingleStep(t.id)) }

func (t *thread) runTo(pc uint64) (err error) {
	for err == nil && t.regs.Rip != pc {
		err = t.step()
	}
	return err
}

// returnAddress is right only at a function's first instruction.
func (t *thread) returnAddress() (uint64, error) {
	var b [8]byte
	_, err := syscall.PtracePeekData(t.id, uintptr(t.regs.Rsp), b[:])
	return binary.LittleEndian.Uint64(b[:]), err
}

// function names the one that was called, and not what the compiler has inlined in it.
func (t *thread) function() string {
	if f := runtime.FuncForPC(uintptr(t.regs.Rip)); f != nil {
		return runtime.FuncForPC(f.Entry()).Name()
	}
	return "the kernel's vDSO"
}

// countMessage steps through the next call of message.
func (t *thread) countMessage(counts tally) error {
	start := uint64(reflect.ValueOf(message).Pointer())
	if err := t.runTo(start); err != nil {
		return err
	}
	end, err := t.returnAddress()
	for err == nil && t.regs.Rip != end {
		switch name := t.function(); {
		case strings.Contains(name, "/internal/softqp."):
			var back uint64
			back, err = t.returnAddress()
			if err == nil {
				err = t.runTo(back)
			}
		case name == "runtime.futex":
			err = errors.New("the thread has met one of the stopped ones; run this again")
		case name == runtime.FuncForPC(uintptr(start)).Name():
			err = t.step()
		default:
			counts[name]++
			err = t.step()
		}
	}
	return err
}
