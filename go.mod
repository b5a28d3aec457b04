module github.com/sluice-rdma/sluice

go 1.26.0

require (
	go.uber.org/atomic v1.12.0
	golang.org/x/net v0.64.0
	golang.org/x/sys v0.50.0
)

require (
	github.com/cloudwego/netpoll v0.7.2
	github.com/ebitengine/purego v0.11.3
	github.com/klauspost/compress v1.20.5
)

require (
	github.com/bytedance/gopkg v0.1.1 // indirect
	github.com/cloudwego/gopkg v0.1.4 // indirect
)
