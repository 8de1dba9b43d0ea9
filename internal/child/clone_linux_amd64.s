#include "textflag.h"

// func clone(call, first, second uintptr) (pid uintptr, errno syscall.Errno)
TEXT ·clone(SB), NOSPLIT|NOFRAME, $0-40
	MOVQ call+0(FP), AX
	MOVQ first+8(FP), DI
	MOVQ second+16(FP), SI

	// Each process has its own registers, so the return address waits in one.
	POPQ  R9
	SYSCALL
	PUSHQ R9

	// A negative result is an errno.
	XORQ  CX, CX
	TESTQ AX, AX
	JGE   done
	SUBQ  AX, CX
	XORQ  AX, AX

done:
	MOVQ AX, pid+24(FP)
	MOVQ CX, errno+32(FP)
	RET
