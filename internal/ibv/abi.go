//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

// This is the part of the libibverbs and librdmacm ABI that Sluice uses, so that it builds
// without their headers. It keeps C's names, and TestABI holds every line against the real ones.
//
// A struct marked "prefix" may be shorter than the real one, and is never allocated here. One marked
// "grows" may be longer. A field has the name of the real one, or gives its path in a comment.

const (
	_IBV_TRANSPORT_IB              = 0
	_IBV_TRANSPORT_IWARP           = 1
	_IBV_LINK_LAYER_ETHERNET       = 2
	_IBV_MTU_256                   = 1
	_IBV_MTU_4096                  = 5
	_IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24
	_IBV_MW_TYPE_2                 = 2

	_IBV_ACCESS_LOCAL_WRITE      = 1
	_IBV_ACCESS_REMOTE_WRITE     = 2
	_IBV_ACCESS_REMOTE_READ      = 4
	_IBV_ACCESS_MW_BIND          = 16
	_IBV_ACCESS_RELAXED_ORDERING = 1 << 20

	_IBV_QPT_RC   = 2
	_IBV_QPS_ERR  = 6
	_IBV_QP_STATE = 1

	_IBV_WR_SEND       = 2
	_IBV_WR_RDMA_WRITE = 0
	_IBV_WR_RDMA_READ  = 4
	_IBV_WR_LOCAL_INV  = 7
	_IBV_WR_BIND_MW    = 8
	_IBV_SEND_SIGNALED = 2
	_IBV_SEND_INLINE   = 8

	_IBV_EVENT_CQ_ERR        = 0
	_IBV_EVENT_QP_FATAL      = 1
	_IBV_EVENT_QP_REQ_ERR    = 2
	_IBV_EVENT_QP_ACCESS_ERR = 3
	_IBV_EVENT_COMM_EST      = 4
	_IBV_EVENT_DEVICE_FATAL  = 8
	_IBV_EVENT_PORT_ACTIVE   = 9
	_IBV_EVENT_PORT_ERR      = 10

	_RDMA_PS_TCP                = 0x106
	_RDMA_PS_UDP                = 0x111
	_RDMA_OPTION_ID             = 0
	_RDMA_OPTION_ID_TOS         = 0
	_RDMA_OPTION_ID_AFONLY      = 2
	_RDMA_OPTION_ID_ACK_TIMEOUT = 3

	_RDMA_CM_EVENT_ADDR_RESOLVED   = 0
	_RDMA_CM_EVENT_ADDR_ERROR      = 1
	_RDMA_CM_EVENT_ROUTE_RESOLVED  = 2
	_RDMA_CM_EVENT_ROUTE_ERROR     = 3
	_RDMA_CM_EVENT_CONNECT_REQUEST = 4
	_RDMA_CM_EVENT_CONNECT_ERROR   = 6
	_RDMA_CM_EVENT_UNREACHABLE     = 7
	_RDMA_CM_EVENT_REJECTED        = 8
	_RDMA_CM_EVENT_ESTABLISHED     = 9
	_RDMA_CM_EVENT_DISCONNECTED    = 10
	_RDMA_CM_EVENT_DEVICE_REMOVAL  = 11
	_RDMA_CM_EVENT_ADDR_CHANGE     = 14
)

type ibv_device struct { // prefix
	_              [2]uintptr
	_              int32
	transport_type int32
	name           [64]byte
	_              [64]byte
	dev_path       [256]byte
	ibdev_path     [256]byte
}

type ibv_context struct { // prefix
	device           *ibv_device
	_                [7]uintptr
	alloc_mw         uintptr // ops.alloc_mw
	_                uintptr
	dealloc_mw       uintptr // ops.dealloc_mw
	_                uintptr
	poll_cq          uintptr // ops.poll_cq
	req_notify_cq    uintptr // ops.req_notify_cq
	_                [12]uintptr
	post_send        uintptr // ops.post_send
	post_recv        uintptr // ops.post_recv
	_                [5]uintptr
	cmd_fd           int32
	async_fd         int32
	num_comp_vectors int32
}

type ibv_device_attr struct {
	fw_ver              [64]byte
	node_guid           uint64
	_                   [3]uint64
	vendor_id           uint32
	_                   [3]uint32
	max_qp_wr           int32
	device_cap_flags    uint32
	_                   [3]int32
	max_cqe             int32
	_                   [2]int32
	max_qp_rd_atom      int32
	_                   [2]int32
	max_qp_init_rd_atom int32
	_                   [16]int32
	_                   [3]uint8
	phys_port_cnt       uint8
}

type ibv_port_attr struct { // grows
	state      int32
	_          int32
	active_mtu int32
	_          [34]uint8
	link_layer uint8
	_          [81]uint8
}

type ibv_async_event struct {
	element    uintptr
	event_type int32
}

type ibv_pd struct { // prefix
	context *ibv_context
}

type ibv_mr struct { // prefix
	_    [3]uintptr
	_    uintptr
	_    uint32
	lkey uint32
	rkey uint32
}

type ibv_mw struct { // prefix
	context *ibv_context
	_       uintptr
	rkey    uint32
}

type ibv_comp_channel struct { // prefix
	_  uintptr
	fd int32
}

type ibv_cq struct { // prefix
	context *ibv_context
	_       [2]uintptr
	_       uint32
	cqe     int32
}

type ibv_qp struct { // prefix
	context *ibv_context
}

type ibv_qp_init_attr struct {
	_               uintptr
	send_cq         *ibv_cq
	recv_cq         *ibv_cq
	_               uintptr
	max_send_wr     uint32 // cap.max_send_wr
	max_recv_wr     uint32 // cap.max_recv_wr
	max_send_sge    uint32 // cap.max_send_sge
	max_recv_sge    uint32 // cap.max_recv_sge
	max_inline_data uint32 // cap.max_inline_data
	qp_type         int32
	_               int32
}

type ibv_qp_attr struct {
	qp_state int32
	_        int32
	_        [17]uint64
}

type ibv_sge struct {
	addr   uint64
	length uint32
	lkey   uint32
}

// Work requests hold addresses as numbers, so that filling one in needs no write barrier.

type ibv_recv_wr struct {
	wr_id   uint64
	next    uintptr
	sg_list uintptr
	num_sge int32
}

type ibv_send_wr struct {
	wr_id           uint64
	next            uintptr
	sg_list         uintptr
	num_sge         int32
	opcode          int32
	send_flags      uint32
	invalidate_rkey uint32
	remote_addr     uint64 // wr.rdma.remote_addr
	rkey            uint32 // wr.rdma.rkey
	_               [6]uint32
	mw              uintptr // bind_mw.mw
	mw_rkey         uint32  // bind_mw.rkey
	mw_mr           uintptr // bind_mw.bind_info.mr
	mw_addr         uint64  // bind_mw.bind_info.addr
	mw_length       uint64  // bind_mw.bind_info.length
	mw_access       uint32  // bind_mw.bind_info.mw_access_flags
}

type ibv_wc struct {
	wr_id      uint64
	status     int32
	_          int32
	vendor_err uint32
	byte_len   uint32
	_          [6]uint32
}

type sockaddr_storage struct {
	ss_family uint16
	_         [3]uint16
	_         [15]uint64
}

type rdma_event_channel struct {
	fd int32
}

type rdma_cm_id struct { // prefix
	verbs    *ibv_context
	_        [2]uintptr
	qp       *ibv_qp
	src      sockaddr_storage // route.addr.src_storage
	dst      sockaddr_storage // route.addr.dst_storage
	_        [5]uint64
	_        [2]uintptr
	_        int32
	port_num uint8
}

type rdma_conn_param struct {
	private_data        *byte
	private_data_len    uint8
	responder_resources uint8
	initiator_depth     uint8
	_                   uint8
	retry_count         uint8
	rnr_retry_count     uint8
	_                   uint32
}

type rdma_cm_event struct { // prefix
	id     *rdma_cm_id
	_      uintptr
	event  int32
	status int32
	conn   rdma_conn_param // param.conn
}
