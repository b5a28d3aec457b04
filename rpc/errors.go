package rpc

import (
	"context"
	"errors"
	"fmt"
	"strconv"
)

// A Code says what kind of failure an [Error] is. The named ones have gRPC's
// numbers, and any other value crosses the wire unchanged.
type Code uint32

// The codes that Sluice itself gives, and the usual ones for handlers.
const (
	OK                Code = 0
	Canceled          Code = 1
	Unknown           Code = 2 // a handler's error that is no *Error
	InvalidArgument   Code = 3
	DeadlineExceeded  Code = 4
	NotFound          Code = 5
	PermissionDenied  Code = 7
	ResourceExhausted Code = 8  // a limit on size was passed
	Unimplemented     Code = 12 // the server has no such method
	Internal          Code = 13 // the handler panicked
	Unavailable       Code = 14 // the connection failed, or the server is shutting down
	DataLoss          Code = 15 // a body failed its checksum
)

var codeNames = map[Code]string{
	OK: "ok", Canceled: "canceled", Unknown: "unknown", InvalidArgument: "invalid argument",
	DeadlineExceeded: "deadline exceeded", NotFound: "not found", PermissionDenied: "permission denied",
	ResourceExhausted: "resource exhausted", Unimplemented: "unimplemented", Internal: "internal",
	Unavailable: "unavailable", DataLoss: "data loss",
}

func (c Code) String() string {
	if name, ok := codeNames[c]; ok {
		return name
	}
	return "code " + strconv.FormatUint(uint64(c), 10)
}

var (
	// ErrNotSent is matched by the error of a call that no handler has seen, and
	// that is therefore safe to make again. Any other call may have run.
	ErrNotSent = errors.New("rpc: the request was not sent")

	// ErrServerClosed is what Serve returns after Shutdown or Close.
	ErrServerClosed = errors.New("rpc: the server is closed")
)

// An Error is the failure of a call. A handler returns one to choose the code.
// With the codes Canceled and DeadlineExceeded, it matches the context's errors.
type Error struct {
	Code    Code
	Message string

	cause   error
	notSent bool
}

// Errorf returns an [*Error] with a message as [fmt.Sprintf] makes it.
func Errorf(code Code, format string, args ...any) error { return errorf(code, format, args...) }

func errorf(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string {
	if e.notSent {
		return fmt.Sprintf("rpc: %v: %s (the request was not sent)", e.Code, e.Message)
	}
	return fmt.Sprintf("rpc: %v: %s", e.Code, e.Message)
}

// Unwrap returns the local cause, such as the connection's error, if there is one.
func (e *Error) Unwrap() error { return e.cause }

// Is matches [ErrNotSent], context.Canceled and context.DeadlineExceeded.
func (e *Error) Is(target error) bool {
	return target == ErrNotSent && e.notSent ||
		target == context.Canceled && e.Code == Canceled ||
		target == context.DeadlineExceeded && e.Code == DeadlineExceeded
}

// CodeOf returns the code that err has, or would have if a handler returned it.
func CodeOf(err error) Code {
	if err == nil {
		return OK
	}
	if e, ok := errors.AsType[*Error](err); ok && e != nil && e.Code != OK {
		return e.Code
	}
	switch {
	case errors.Is(err, context.Canceled):
		return Canceled
	case errors.Is(err, context.DeadlineExceeded):
		return DeadlineExceeded
	}
	return Unknown
}

func unavailable(cause error) *Error {
	return &Error{Code: Unavailable, Message: cause.Error(), cause: cause}
}

func interrupted(ctx context.Context) *Error {
	cause := context.Cause(ctx)
	if errors.Is(cause, ErrNotSent) {
		cause = ctx.Err() // that was another call, and this one may have run
	}
	return &Error{Code: CodeOf(ctx.Err()), Message: cause.Error(), cause: cause}
}

// unsent returns a copy, because one error may end many calls.
func (e *Error) unsent() *Error {
	c := *e
	c.notSent = true
	return &c
}

func violation(format string, args ...any) error {
	return fmt.Errorf("the peer broke Sluice's RPC protocol: "+format, args...)
}
