// The part of the libibverbs and librdmacm ABI that Sluice uses, so that it
// builds without their headers. TestABI holds every line against the real ones:
//
//   struct sl_X is struct X. One marked "prefix" may be shorter, and is never
//   allocated here. One marked "grows" may be longer. A field has the name of the
//   real one, or gives its path in a comment. Fields that start with "pad" are
//   not used. SL_X equals X.
#ifndef SLUICE_ABI_H
#define SLUICE_ABI_H

#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

enum {
	SL_IBV_TRANSPORT_IB = 0,
	SL_IBV_TRANSPORT_IWARP = 1,
	SL_IBV_LINK_LAYER_ETHERNET = 2,
	SL_IBV_MTU_256 = 1,
	SL_IBV_MTU_4096 = 5,
	SL_IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
	SL_IBV_MW_TYPE_2 = 2,

	SL_IBV_ACCESS_LOCAL_WRITE = 1,
	SL_IBV_ACCESS_REMOTE_WRITE = 2,
	SL_IBV_ACCESS_REMOTE_READ = 4,
	SL_IBV_ACCESS_MW_BIND = 16,
	SL_IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

	SL_IBV_QPT_RC = 2,
	SL_IBV_QPS_ERR = 6,
	SL_IBV_QP_STATE = 1,

	SL_IBV_WR_SEND = 2,
	SL_IBV_WR_RDMA_WRITE = 0,
	SL_IBV_WR_RDMA_READ = 4,
	SL_IBV_WR_LOCAL_INV = 7,
	SL_IBV_WR_BIND_MW = 8,
	SL_IBV_SEND_SIGNALED = 2,
	SL_IBV_SEND_INLINE = 8,

	SL_IBV_EVENT_CQ_ERR = 0,
	SL_IBV_EVENT_QP_FATAL = 1,
	SL_IBV_EVENT_QP_REQ_ERR = 2,
	SL_IBV_EVENT_QP_ACCESS_ERR = 3,
	SL_IBV_EVENT_COMM_EST = 4,
	SL_IBV_EVENT_DEVICE_FATAL = 8,

	SL_RDMA_PS_TCP = 0x106,
	SL_RDMA_PS_UDP = 0x111,
	SL_RDMA_OPTION_ID = 0,
	SL_RDMA_OPTION_ID_TOS = 0,
	SL_RDMA_OPTION_ID_AFONLY = 2,
	SL_RDMA_OPTION_ID_ACK_TIMEOUT = 3,

	SL_RDMA_CM_EVENT_ADDR_RESOLVED = 0,
	SL_RDMA_CM_EVENT_ADDR_ERROR = 1,
	SL_RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
	SL_RDMA_CM_EVENT_ROUTE_ERROR = 3,
	SL_RDMA_CM_EVENT_CONNECT_REQUEST = 4,
	SL_RDMA_CM_EVENT_CONNECT_ERROR = 6,
	SL_RDMA_CM_EVENT_UNREACHABLE = 7,
	SL_RDMA_CM_EVENT_REJECTED = 8,
	SL_RDMA_CM_EVENT_ESTABLISHED = 9,
	SL_RDMA_CM_EVENT_DISCONNECTED = 10,
	SL_RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
	SL_RDMA_CM_EVENT_ADDR_CHANGE = 14,
};

struct sl_ibv_device { // prefix
	void *pad0[2];
	int pad1;
	int transport_type;
	char name[64];
	char pad2[64];
	char dev_path[256];
	char ibdev_path[256];
};

struct sl_ibv_pd;
struct sl_ibv_mw;
struct sl_ibv_cq;
struct sl_ibv_qp;
struct sl_ibv_wc;
struct sl_ibv_send_wr;
struct sl_ibv_recv_wr;

struct sl_ibv_context { // prefix
	struct sl_ibv_device *device;
	void *pad0[7];
	struct sl_ibv_mw *(*alloc_mw)(struct sl_ibv_pd *, int); // ops.alloc_mw
	void *pad1;
	int (*dealloc_mw)(struct sl_ibv_mw *); // ops.dealloc_mw
	void *pad2;
	int (*poll_cq)(struct sl_ibv_cq *, int, struct sl_ibv_wc *); // ops.poll_cq
	int (*req_notify_cq)(struct sl_ibv_cq *, int); // ops.req_notify_cq
	void *pad3[12];
	int (*post_send)(struct sl_ibv_qp *, struct sl_ibv_send_wr *, struct sl_ibv_send_wr **); // ops.post_send
	int (*post_recv)(struct sl_ibv_qp *, struct sl_ibv_recv_wr *, struct sl_ibv_recv_wr **); // ops.post_recv
	void *pad4[5];
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
};

struct sl_ibv_device_attr {
	char fw_ver[64];
	uint64_t node_guid;
	uint64_t pad0[3];
	uint32_t vendor_id;
	uint32_t pad1[3];
	int max_qp_wr;
	unsigned device_cap_flags;
	int pad2[3];
	int max_cqe;
	int pad3[2];
	int max_qp_rd_atom;
	int pad4[2];
	int max_qp_init_rd_atom;
	int pad5[16];
	uint8_t pad6[3];
	uint8_t phys_port_cnt;
};

struct sl_ibv_port_attr { // grows
	int state;
	int pad0;
	int active_mtu;
	uint8_t pad1[34];
	uint8_t link_layer;
	uint8_t pad2[81];
};

struct sl_ibv_async_event {
	uintptr_t element;
	int event_type;
};

struct sl_ibv_pd { // prefix
	struct sl_ibv_context *context;
};

struct sl_ibv_mr { // prefix
	void *pad0[3];
	size_t pad1;
	uint32_t pad2;
	uint32_t lkey;
	uint32_t rkey;
};

struct sl_ibv_mw { // prefix
	struct sl_ibv_context *context;
	void *pad0;
	uint32_t rkey;
};

struct sl_ibv_comp_channel { // prefix
	void *pad0;
	int fd;
};

struct sl_ibv_cq { // prefix
	struct sl_ibv_context *context;
	void *pad0[2];
	uint32_t pad1;
	int cqe;
};

struct sl_ibv_qp { // prefix
	struct sl_ibv_context *context;
};

struct sl_ibv_qp_init_attr {
	void *pad0;
	struct sl_ibv_cq *send_cq;
	struct sl_ibv_cq *recv_cq;
	void *pad1;
	uint32_t max_send_wr; // cap.max_send_wr
	uint32_t max_recv_wr; // cap.max_recv_wr
	uint32_t max_send_sge; // cap.max_send_sge
	uint32_t max_recv_sge; // cap.max_recv_sge
	uint32_t max_inline_data; // cap.max_inline_data
	int qp_type;
	int pad2;
};

struct sl_ibv_qp_attr {
	int qp_state;
	int pad0;
	uint64_t pad1[17];
};

struct sl_ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct sl_ibv_recv_wr {
	uint64_t wr_id;
	struct sl_ibv_recv_wr *next;
	struct sl_ibv_sge *sg_list;
	int num_sge;
};

struct sl_ibv_send_wr {
	uint64_t wr_id;
	struct sl_ibv_send_wr *next;
	struct sl_ibv_sge *sg_list;
	int num_sge;
	int opcode;
	unsigned send_flags;
	uint32_t invalidate_rkey;
	uint64_t remote_addr; // wr.rdma.remote_addr
	uint32_t rkey; // wr.rdma.rkey
	uint32_t pad1[6];
	struct sl_ibv_mw *mw; // bind_mw.mw
	uint32_t mw_rkey; // bind_mw.rkey
	struct sl_ibv_mr *mw_mr; // bind_mw.bind_info.mr
	uint64_t mw_addr; // bind_mw.bind_info.addr
	uint64_t mw_length; // bind_mw.bind_info.length
	unsigned mw_access; // bind_mw.bind_info.mw_access_flags
};

struct sl_ibv_wc {
	uint64_t wr_id;
	int status;
	int pad0;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t pad1[6];
};

struct sl_rdma_event_channel {
	int fd;
};

struct sl_rdma_cm_id { // prefix
	struct sl_ibv_context *verbs;
	void *pad0[2];
	struct sl_ibv_qp *qp;
	struct sockaddr_storage src; // route.addr.src_storage
	struct sockaddr_storage dst; // route.addr.dst_storage
	uint64_t pad1[5];
	void *pad2[2];
	int pad3;
	uint8_t port_num;
};

struct sl_rdma_conn_param {
	const void *private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t pad0;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint32_t pad1;
};

struct sl_rdma_cm_event { // prefix
	struct sl_rdma_cm_id *id;
	void *pad0;
	int event;
	int status;
	struct sl_rdma_conn_param conn; // param.conn
};

#endif
