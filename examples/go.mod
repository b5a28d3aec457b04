module github.com/sluice-rdma/sluice/examples

go 1.26.0

require github.com/sluice-rdma/sluice v0.0.0

require (
	github.com/klauspost/compress v1.20.5 // indirect
	golang.org/x/sys v0.50.0 // indirect
)

replace github.com/sluice-rdma/sluice => ../
