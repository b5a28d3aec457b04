package rpc

import (
	"context"
	"encoding/json"
)

// A Codec turns values into bytes and back. Both methods are given a pointer to the value.
type Codec interface {
	Marshal(v any) ([]byte, error)
	Unmarshal(data []byte, v any) error
}

// JSON is the Codec of package encoding/json.
type JSON struct{}

// Marshal implements [Codec].
func (JSON) Marshal(v any) ([]byte, error) { return json.Marshal(v) }

// Unmarshal implements [Codec].
func (JSON) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

// A Method gives a method's requests and replies their types. Declare it once, for both ends:
//
//	var Get = rpc.Method[GetRequest, GetReply]{Name: "get"}
//
// A request that does not encode or decode fails with [InvalidArgument], and a reply with [Internal].
type Method[Req, Rep any] struct {
	Name string
	// Codec is JSON if it is nil.
	Codec Codec
}

// A coder is a Codec for one direction, whose failures have one code.
type coder[T any] struct {
	codec Codec
	code  Code
}

func (m Method[Req, Rep]) coders() (coder[Req], coder[Rep]) {
	codec := m.Codec
	if codec == nil {
		codec = JSON{}
	}
	return coder[Req]{codec, InvalidArgument}, coder[Rep]{codec, Internal}
}

func (c coder[T]) encode(v *T) ([]byte, *Error) {
	b, err := c.codec.Marshal(v)
	if err != nil {
		return nil, errorf(c.code, "encoding a %T: %w", v, err)
	}
	return b, nil
}

func (c coder[T]) decode(b []byte, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	v := new(T)
	if err := c.codec.Unmarshal(b, v); err != nil {
		return nil, errorf(c.code, "decoding a %T: %w; check that both ends have the same types and Codec", v, err)
	}
	return v, nil
}

// Call is [Client.Call] with types.
func (m Method[Req, Rep]) Call(ctx context.Context, c *Client, req *Req) (*Rep, error) {
	requests, replies := m.coders()
	b, err := requests.encode(req)
	if err != nil {
		return nil, err.unsent()
	}
	return replies.decode(c.Call(ctx, m.Name, b))
}

// Handle is [Server.HandleFunc] with types.
func (m Method[Req, Rep]) Handle(s *Server, f func(ctx context.Context, req *Req) (*Rep, error)) {
	if f == nil {
		s.HandleFunc(m.Name, nil)
		return
	}
	requests, replies := m.coders()
	s.HandleFunc(m.Name, func(ctx context.Context, b []byte) ([]byte, error) {
		req, err := requests.decode(b, nil)
		if err != nil {
			return nil, err
		}
		reply, err := f(ctx, req)
		if err != nil {
			return nil, err
		}
		b, failure := replies.encode(reply)
		return b, failure.public()
	})
}

// OpenStream is [Client.OpenStream] with types.
func (m Method[Req, Rep]) OpenStream(ctx context.Context, c *Client) (*TypedStream[Req, Rep], error) {
	st, err := c.OpenStream(ctx, m.Name)
	if err != nil {
		return nil, err
	}
	requests, replies := m.coders()
	return &TypedStream[Req, Rep]{st, requests, replies}, nil
}

// HandleStream is [Server.HandleStream] with types.
func (m Method[Req, Rep]) HandleStream(s *Server, f func(ctx context.Context, st *TypedStream[Rep, Req]) error) {
	if f == nil {
		s.HandleStream(m.Name, nil)
		return
	}
	requests, replies := m.coders()
	s.HandleStream(m.Name, func(ctx context.Context, st *Stream) error {
		return f(ctx, &TypedStream[Rep, Req]{st, replies, requests})
	})
}

// A TypedStream is a [Stream] that sends Out and receives In. A message that does not encode
// or decode fails only that Send or Recv.
type TypedStream[Out, In any] struct {
	st  *Stream
	out coder[Out]
	in  coder[In]
}

// Send is as in [Stream].
func (t *TypedStream[Out, In]) Send(msg *Out) error {
	b, err := t.out.encode(msg)
	if err != nil {
		return err.unsent()
	}
	return t.st.Send(b)
}

// Recv is as in [Stream].
func (t *TypedStream[Out, In]) Recv() (*In, error) { return t.in.decode(t.st.Recv()) }

// CloseSend is as in [Stream].
func (t *TypedStream[Out, In]) CloseSend() error { return t.st.CloseSend() }
