//go:build linux && !cgo && sluice_purego

#include "go_asm.h"
#include "textflag.h"

GLOBL ·stub(SB), NOPTR|RODATA, $8
DATA ·stub(SB)/8, $stub<>(SB)

// This is int stub(struct frame *), by C's convention. It lays out its own frame, because Go's
// would keep R29 below the stack pointer, where C writes.
#define first 16(RSP)
#define current 24(RSP)
#define errno 32(RSP)
TEXT stub<>(SB), NOSPLIT|NOFRAME, $0
	SUB  $48, RSP
	MOVD R30, 0(RSP)
	MOVD R0, first
	MOVD R0, current
	MOVD $·errnoLocation(SB), R9 // in two steps, or the assembler would use R27, which C expects back
	MOVD (R9), R9
	BL   (R9)
	MOVD R0, errno
	MOVD current, R10

again:
	MOVD errno, R9
	MOVW ZR, (R9)
	LDP  (frame_args+0)(R10), (R0, R1)
	LDP  (frame_args+16)(R10), (R2, R3)
	MOVD (frame_args+32)(R10), R4
	MOVD frame_function(R10), R9
	BL   (R9)
	MOVD first, R10
	MOVD R0, frame_result(R10)
	CBNZW R0, done
	MOVD current, R10
	MOVD frame_next(R10), R10
	MOVD R10, current
	CBNZ R10, again

done:
	MOVD errno, R9
	MOVW (R9), R0
	MOVD 0(RSP), R30
	ADD  $48, RSP
	RET
