module github.com/sluice-rdma/sluice/bench

go 1.26.0

require github.com/sluice-rdma/sluice v0.0.0

replace github.com/sluice-rdma/sluice => ../
