module github.com/sluice-rdma/sluice/bench

go 1.26.0

require (
	github.com/cloudwego/netpoll v0.7.2
	github.com/sluice-rdma/sluice v0.0.0
	go.uber.org/atomic v1.12.0
)

require (
	github.com/bytedance/gopkg v0.1.1 // indirect
	github.com/cloudwego/gopkg v0.1.4 // indirect
	github.com/klauspost/compress v1.20.5 // indirect
	golang.org/x/net v0.64.0 // indirect
	golang.org/x/text v0.44.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260817212433-ac3dfec99bb1 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

require (
	golang.org/x/sys v0.50.0
	google.golang.org/grpc v1.85.0
)

replace github.com/sluice-rdma/sluice => ../
