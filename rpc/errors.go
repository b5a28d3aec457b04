package rpc

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/sluice-rdma/sluice/internal/fault"
)

// A Code says what kind of failure an [Error] is. The named ones have gRPC's
// numbers, and any other value crosses the wire unchanged.
type Code uint32

// The codes. Those with a comment are also given by Sluice itself.
const (
	OK                 Code = 0
	Canceled           Code = 1 // the caller's context was cancelled
	Unknown            Code = 2 // a handler's error that is no *Error
	InvalidArgument    Code = 3 // a setting or a request is invalid
	DeadlineExceeded   Code = 4 // the caller's deadline passed
	NotFound           Code = 5
	AlreadyExists      Code = 6
	PermissionDenied   Code = 7
	ResourceExhausted  Code = 8 // a limit was passed, or no room came free
	FailedPrecondition Code = 9 // a stream was used after its end
	Aborted            Code = 10
	OutOfRange         Code = 11
	Unimplemented      Code = 12 // the server has no such method
	Internal           Code = 13 // the handler panicked
	Unavailable        Code = 14 // the connection failed, or the server is full or shutting down
	DataLoss           Code = 15 // a body failed its checksum, or its memory failed
	Unauthenticated    Code = 16 // the server's Authenticate refused the connection
)

var codeNames = map[Code]string{
	OK: "ok", Canceled: "canceled", Unknown: "unknown", InvalidArgument: "invalid argument",
	DeadlineExceeded: "deadline exceeded", NotFound: "not found", AlreadyExists: "already exists",
	PermissionDenied: "permission denied", ResourceExhausted: "resource exhausted",
	FailedPrecondition: "failed precondition", Aborted: "aborted", OutOfRange: "out of range",
	Unimplemented: "unimplemented", Internal: "internal", Unavailable: "unavailable",
	DataLoss: "data loss", Unauthenticated: "unauthenticated",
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
	// Details is for the caller's program, and may hold any bytes. It reaches the caller if it
	// fits the client's MaxHeaderSize beside the message.
	Details string

	cause   error
	notSent bool
}

// Errorf returns an [*Error] with a message as [fmt.Errorf] makes it, which wraps what %w names.
// Only the code and the text cross the connection.
func Errorf(code Code, format string, args ...any) error { return errorf(code, format, args...) }

func errorf(code Code, format string, args ...any) *Error {
	err := fmt.Errorf(format, args...)
	e := &Error{Code: code, Message: err.Error(), cause: errors.Unwrap(err)}
	if _, several := err.(interface{ Unwrap() []error }); several {
		e.cause = err
	}
	return e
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
	if r, ok := cause.(refusal); ok { //nolint:errorlint // only the outermost counts
		return r.status
	}
	return &Error{Code: Unavailable, Message: cause.Error(), cause: cause}
}

func interrupted(ctx context.Context) *Error {
	cause := context.Cause(ctx)
	if errors.Is(cause, ErrNotSent) {
		cause = ctx.Err() // that was another call, and this one may have run
	}
	return &Error{Code: CodeOf(ctx.Err()), Message: cause.Error(), cause: cause}
}

var (
	errFault     = errorf(DataLoss, "a body was not moved: %w", fault.Err)
	errPeerFault = errorf(DataLoss, "the peer could not send a body: %w", fault.Err)
)

// faultOf is for the error of a copy.
func faultOf(err error) *Error {
	if err != nil {
		return errFault
	}
	return nil
}

// unsent returns a copy, because one error may end many calls.
func (e *Error) unsent() *Error {
	c := *e
	c.notSent = true
	return &c
}

// public returns a copy that a caller may change, or nil.
func (e *Error) public() error {
	if e == nil {
		return nil
	}
	c := *e
	return &c
}

// A refusal is a server's reason to take no connection.
type refusal struct{ status *Error }

func (r refusal) Error() string { return r.status.Message }

// statusOf returns the failure that a reply or a refusal stands for, or nil.
func statusOf(m *message, flags frameFlags) *Error {
	if m.word == 0 {
		return nil
	}
	if flags&flagFault != 0 {
		return errPeerFault
	}
	return &Error{Code: Code(min(m.word, math.MaxUint32)), Message: string(m.name), Details: string(m.header), notSent: flags&flagNotRun != 0}
}

// statusMessage is the reverse, within maxSize.
func statusMessage(err error, maxSize int) (m message) {
	// The error's methods are the handler's code, and may panic.
	defer func() {
		if v := recover(); v != nil {
			m = message{word: uint64(Internal), name: fmt.Appendf(nil, "the handler returned a broken %T", err)}
		}
	}()
	text, details := err.Error(), ""
	if e, ok := errors.AsType[*Error](err); ok {
		details = e.Details
		if error(e) == err { //nolint:errorlint // a wrapper's text is kept whole
			text = e.Message
		}
	}
	if details != "" && len(text)+len(details) > maxSize {
		text, details = fmt.Sprintf("(its %d bytes of details exceed the client's MaxHeaderSize) %s", len(details), text), ""
	}
	return message{word: uint64(CodeOf(err)), name: []byte(text[:min(len(text), maxSize)]), header: []byte(details)}
}

func violation(format string, args ...any) error {
	return fmt.Errorf("the peer broke Sluice's RPC protocol: "+format, args...)
}
