package rpc

import (
	"context"
	"errors"
	"math"
	"testing"
)

type number struct{ N float64 }

// textCodec carries a string as it is.
type textCodec struct{}

func (textCodec) Marshal(v any) ([]byte, error) { return []byte(*v.(*string)), nil }

func (textCodec) Unmarshal(data []byte, v any) error {
	*v.(*string) = string(data)
	return nil
}

func TestTypedCalls(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		root := Method[number, number]{Name: "root"}
		root.Handle(s.Server, func(_ context.Context, req *number) (*number, error) {
			if req.N == 0 {
				return nil, Errorf(OutOfRange, "zero")
			}
			return &number{math.Sqrt(req.N)}, nil
		})
		if got, err := root.Call(patient(t), c, &number{9}); err != nil || got.N != 3 {
			t.Errorf("got %v, %v", got, err)
		}
		failure := func(n float64) error {
			_, err := root.Call(patient(t), c, &number{n})
			return err
		}
		wantError(t, failure(0), OutOfRange, sent, "zero")
		wantError(t, failure(math.NaN()), InvalidArgument, notSent, "encoding a *rpc.number")
		wantError(t, failure(-1), Internal, sent, "encoding a *rpc.number")
		wantError(t, roundTrip(patient(t), c, "root", []byte("{")), InvalidArgument, sent, "decoding a *rpc.number")
		_, err := Method[number, string]{Name: "root"}.Call(patient(t), c, &number{9})
		wantError(t, err, Internal, sent, "same types and Codec")
		root.Handle(s.Server, nil)
		wantError(t, failure(9), Unimplemented, notSent, "no method")

		got, err := Method[string, string]{Name: "echo", Codec: textCodec{}}.Call(patient(t), c, new("\xff"))
		if err != nil || *got != "\xff" {
			t.Errorf("a codec of the caller's gave %v, %v", got, err)
		}
	})
}

func TestTypedStreams(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		length := Method[string, number]{Name: "length"}
		length.HandleStream(s.Server, func(_ context.Context, st *TypedStream[number, string]) error {
			word, err := st.Recv()
			if err != nil {
				return err
			}
			wantError(t, st.Send(&number{math.NaN()}), Internal, notSent, "encoding")
			return st.Send(&number{float64(len(*word))})
		})
		st, err := length.OpenStream(patient(t), c)
		must(t, err)
		must(t, errors.Join(st.Send(new("four")), st.CloseSend()))
		if got, err := st.Recv(); err != nil || got.N != 4 {
			t.Errorf("got %v, %v", got, err)
		}
		_, err = st.Recv()
		wantEOF(t, err)

		untyped := openStream(patient(t), t, c, "length")
		must(t, untyped.Send([]byte("4")))
		wantError(t, recvError(untyped), InvalidArgument, sent, "decoding a *string")
	})
}
