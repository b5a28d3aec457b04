package conn_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"testing"
	"time"
)

func (s stack) tlsPair(t *testing.T) (client, server *tls.Conn) {
	t.Helper()
	const name = "sluice.test"
	public, private, err := ed25519.GenerateKey(nil)
	noError(t, err)
	template := &x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	noError(t, err)
	certificate, err := x509.ParseCertificate(der)
	noError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(certificate)

	a, b := s.pair(t)
	client = tls.Client(a, &tls.Config{RootCAs: roots, ServerName: name})
	server = tls.Server(b, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}})
	waitAll(t, spawn(client.Handshake), spawn(server.Handshake))
	return client, server
}

func TestTLSStreamSurvivesATimeoutAndEndsInOrder(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		client, server := s.tlsPair(t)
		// TLS gives the connection up unless the error is temporary.
		noError(t, server.SetReadDeadline(time.Now().Add(moment)))
		wantTimeout(t, readError(server), "read")
		noError(t, server.SetReadDeadline(patience()))
		wantWorking(t, client, server)

		data := noise(1, s.bulk()/4)
		writer := spawn(func() error { return errors.Join(put(client, data), client.Close()) })
		noError(t, getLast(server, data))
		waitAll(t, writer)
	})
}

func TestTLSCloseBreaksABlockedWrite(t *testing.T) {
	zeros := make([]byte, 16<<20)
	onAll(t, func(t *testing.T, s stack) {
		client, server := s.tlsPair(t)
		noError(t, client.NetConn().(duplex).SetWriteBuffer(smallBuffer))
		// No window holds this much, so the one Write is under way when Close comes.
		writer := spawn(func() error { return put(client, zeros) })
		noError(t, readError(server))
		writer.blocked(t)
		noError(t, client.Close())
		if err := writer.wait(t); !errors.Is(err, net.ErrClosed) {
			t.Fatalf("Write returned %v, want net.ErrClosed", err)
		}
	})
}
