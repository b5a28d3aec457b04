package main

import (
	"cmp"
	"html/template"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice-rdma/sluice/conn"
)

// The template escapes what it is given, which matters because a detail may quote a peer.
var page = template.Must(template.New("").Funcs(template.FuncMap{"suspended": conn.Suspended}).Parse(`<!DOCTYPE html>
<title>Sluice</title>
{{range .Fast}}<form method="post">
<input type="hidden" name="transport" value="{{.}}">
{{if suspended .}}{{.}} is suspended. <button name="do" value="resume">Resume</button>
{{else}}{{.}} is allowed. <button name="do" value="suspend">Move to TCP</button>
{{end}}</form>
{{end}}<table border="1">
<tr><th>Network<th>Local<th>Remote<th>Path<th>Read<th>Written<th>Waits for room<th>Overflows to TCP<th>Pinned<th>Switches<th>Why
{{range .Connections}}<tr><td>{{.Network}}<td>{{.LocalAddr}}<td>{{.RemoteAddr}}<td>{{.Info.Path}} {{.Info.Device}}
{{- with .Stats}}<td>{{.BytesRead}}<td>{{.BytesWritten}}<td>{{.CreditStalls}}<td>{{.WindowStalls}}<td>{{.RegisteredBytes}}{{end -}}
<td>{{.Info.Switches}}<td>{{.Info.LastSwitch.Cause}} {{.Info.LastSwitch.Detail}}{{range .Fallbacks}}<br>{{.}}{{end}}
{{end}}</table>
`))

var fastTransports = []conn.Transport{conn.RDMA, conn.SHM}

// debugPage lists the connections, and can move the process to TCP and back. It asks for no
// password, so serve it where only operators can reach it.
func debugPage(connections func() []conn.Status) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		all := connections()
		slices.SortFunc(all, func(a, b conn.Status) int {
			return cmp.Or(cmp.Compare(a.LocalAddr.String(), b.LocalAddr.String()), cmp.Compare(a.RemoteAddr.String(), b.RemoteAddr.String()))
		})
		w.Header().Set("Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'")
		_ = page.Execute(w, map[string]any{"Fast": fastTransports, "Connections": all}) // it fails only if the client has gone
	})
	mux.HandleFunc("POST /{$}", move)
	// A page from another site must not act through an operator's browser.
	return byAddressOnly(http.NewCrossOriginProtection().Handler(mux))
}

func move(w http.ResponseWriter, r *http.Request) {
	do := map[string]func(conn.Transport){"suspend": conn.Suspend, "resume": conn.Resume}[r.PostFormValue("do")]
	i := slices.IndexFunc(fastTransports, func(t conn.Transport) bool { return t.String() == r.PostFormValue("transport") })
	if do == nil || i < 0 {
		http.Error(w, "post do=suspend or do=resume, with transport=rdma or transport=shm", http.StatusBadRequest)
		return
	}
	do(fastTransports[i])
	http.Redirect(w, r, "./", http.StatusSeeOther)
}

// byAddressOnly refuses a name, which another site could have pointed at this host.
func byAddressOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host, _, err := net.SplitHostPort(r.Host)
		if err != nil {
			host = strings.Trim(r.Host, "[]")
		}
		if _, err := netip.ParseAddr(host); err != nil && host != "localhost" {
			http.Error(w, "open this page by its IP address, or as localhost", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}
