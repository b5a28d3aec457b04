package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
)

func TestVersion(t *testing.T) {
	if code, out, log := sluice(t.Context(), "version"); code != 0 || !strings.Contains(out, runtime.Version()) {
		t.Errorf("exit code %d\n%s%s", code, out, log)
	}
	text := describeBuild(&debug.BuildInfo{Main: debug.Module{Version: "v1.2.3"}, Settings: []debug.BuildSetting{
		{Key: "vcs.revision", Value: "abc123"}, {Key: "vcs.modified", Value: "true"},
		{Key: "CGO_ENABLED", Value: "0"}, {Key: "-ldflags", Value: "-X main.token=hidden"},
	}}).text()
	expectIn(t, text, "v1.2.3", "abc123, with local changes", "without cgo")
	if strings.Contains(text, "hidden") {
		t.Error(text)
	}
	text = describeBuild(&debug.BuildInfo{Settings: []debug.BuildSetting{{Key: "-tags", Value: "netgo,sluice_purego"}}}).text()
	expectIn(t, text, "with the tag sluice_purego")
}

func TestRPCVersionIsTheDocumentedOne(t *testing.T) {
	expectInFile(t, "../../docs/protocol.md", fmt.Sprintf("| Version: %d |", thisBuild().Wire.RPC))
}
