//go:build linux && !cgo && sluice_purego

#include "go_asm.h"
#include "textflag.h"

GLOBL ·stub(SB), NOPTR|RODATA, $8
DATA ·stub(SB)/8, $stub<>(SB)

// This is int stub(struct frame *), by C's convention. With the saved BP, the locals leave
// the stack aligned to 16 bytes.
#define first 0(SP)
#define current 8(SP)
#define errno 16(SP)
TEXT stub<>(SB), NOSPLIT, $32
	MOVQ DI, first
	MOVQ DI, current
	MOVQ ·errnoLocation(SB), AX
	CALL AX
	MOVQ AX, errno
	MOVQ current, R10

again:
	MOVQ errno, AX
	MOVL $0, (AX)
	MOVQ (frame_args+0)(R10), DI
	MOVQ (frame_args+8)(R10), SI
	MOVQ (frame_args+16)(R10), DX
	MOVQ (frame_args+24)(R10), CX
	MOVQ (frame_args+32)(R10), R8
	MOVQ frame_function(R10), AX
	CALL AX
	MOVQ first, R10
	MOVQ AX, frame_result(R10)
	TESTL AX, AX
	JNE done
	MOVQ current, R10
	MOVQ frame_next(R10), R10
	MOVQ R10, current
	TESTQ R10, R10
	JNE again

done:
	MOVQ errno, AX
	MOVL (AX), AX
	RET
