package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

func bodyOf(t *testing.T) func(*http.Response, error) string {
	return func(reply *http.Response, err error) string {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		defer reply.Body.Close()
		body, err := io.ReadAll(reply.Body)
		if err != nil || reply.StatusCode != http.StatusOK {
			t.Fatalf("%s, %v: %s", reply.Status, err, body)
		}
		return string(body)
	}
}

func TestDebugPageMovesABusyConnection(t *testing.T) {
	s, transport := testSite(t)
	if transport == "tcp" {
		t.Skip("this host has no fast path")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	said, out := io.Pipe()
	done := make(chan error, 1)
	go func() {
		defer out.Close()
		done <- watch(ctx, s, "127.0.0.1:0", out)
	}()
	defer func() {
		conn.Resume(conn.RDMA)
		conn.Resume(conn.SHM)
		if cancel(); <-done != nil {
			t.Error("an echo failed")
		}
	}()
	line, err := bufio.NewReader(said).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	urls := regexp.MustCompile(`http://(\S+)/`).FindAllStringSubmatch(line, 2)
	debug, public := urls[0][0], urls[1][1]

	// Both ends of the one connection are in this process.
	await := func(path, switches string) {
		t.Helper()
		row := regexp.MustCompile(regexp.QuoteMeta(public) + `(<td>\S+)?<td>` + path + ` \w*(<td>[1-9]\d*){2}(<td>\d+){3}<td>` + switches + `<td>`)
		for text := ""; len(row.FindAllString(text, -1)) != 2; time.Sleep(10 * time.Millisecond) {
			if text = bodyOf(t)(http.Get(debug)); ctx.Err() != nil {
				t.Fatalf("want two rows with %s after %s switches:\n%s", path, switches, text)
			}
		}
	}
	await(transport, "0")
	if text := bodyOf(t)(http.PostForm(debug, url.Values{"do": {"suspend"}, "transport": {transport}})); !strings.Contains(text, transport+" is suspended") {
		t.Error(text)
	}
	await("tcp", "1")
	bodyOf(t)(http.PostForm(debug, url.Values{"do": {"resume"}, "transport": {transport}}))
	await(transport, "2")

	client := &http.Client{Transport: s.transport(nil)}
	defer client.CloseIdleConnections()
	if text := bodyOf(t)(client.Get("http://" + public)); text != "" {
		t.Errorf("the public listener answers with %s", text)
	}
}

func TestDebugPageRefusesWhatAnOperatorDidNotPost(t *testing.T) {
	defer conn.Resume(conn.SHM)
	const form = "do=suspend&transport=shm"
	for _, c := range []struct {
		method, host, site, form string
		want                     int
	}{
		{"GET", "localhost:6060", "", form, http.StatusOK},
		{"PUT", "[::1]", "", form, http.StatusMethodNotAllowed},
		{"POST", "127.0.0.1:6060", "cross-site", form, http.StatusForbidden},
		{"POST", "other.example:6060", "same-origin", form, http.StatusForbidden},
		{"POST", "127.0.0.1:6060", "", "do=suspend&transport=tcp", http.StatusBadRequest},
		{"POST", "127.0.0.1:6060", "", "transport=shm", http.StatusBadRequest},
	} {
		r, w := httptest.NewRequest(c.method, "http://"+c.host+"/?"+form, strings.NewReader(c.form)), httptest.NewRecorder()
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		r.Header.Set("Sec-Fetch-Site", c.site)
		if debugPage(conn.Connections).ServeHTTP(w, r); w.Code != c.want || conn.Suspended(conn.SHM) {
			t.Fatalf("%+v gave %d, and suspended is %v", c, w.Code, conn.Suspended(conn.SHM))
		}
	}
}

func TestDebugPageShowsAPeersTextAsText(t *testing.T) {
	const text = "<b>bold</b>"
	w := httptest.NewRecorder()
	debugPage(func() []conn.Status {
		return []conn.Status{{
			LocalAddr: new(net.TCPAddr), RemoteAddr: &net.TCPAddr{Zone: text},
			Info: conn.Info{LastSwitch: conn.Switch{Detail: text}}, Fallbacks: []conn.Fallback{{Detail: text}},
		}}
	}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "http://localhost/", nil))
	if got := w.Body.String(); strings.Contains(got, "<b>") || strings.Count(got, "&lt;b&gt;bold") != 3 {
		t.Error(got)
	}
}
