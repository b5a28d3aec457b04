// The calls that Go makes. Each sl_X calls X in the library that sl_load opened,
// and calls it again if a signal interrupts it.
#ifndef SLUICE_SHIM_H
#define SLUICE_SHIM_H

#include "abi.h"

// Each entry is (result, name, parameters, arguments). P fails with NULL, I with
// anything but 0, and V never.
#define SL_VERBS(P, I, V) \
	P(struct sl_ibv_device **, ibv_get_device_list, (int *n), (n)) \
	V(void, ibv_free_device_list, (struct sl_ibv_device **l), (l)) \
	P(struct sl_ibv_context *, ibv_open_device, (struct sl_ibv_device *d), (d)) \
	I(int, ibv_close_device, (struct sl_ibv_context *c), (c)) \
	I(int, ibv_query_device, (struct sl_ibv_context *c, struct sl_ibv_device_attr *a), (c, a)) \
	I(int, ibv_query_port, (struct sl_ibv_context *c, uint8_t n, struct sl_ibv_port_attr *a), (c, n, a)) \
	I(int, ibv_get_async_event, (struct sl_ibv_context *c, struct sl_ibv_async_event *e), (c, e)) \
	V(void, ibv_ack_async_event, (struct sl_ibv_async_event *e), (e)) \
	P(struct sl_ibv_pd *, ibv_alloc_pd, (struct sl_ibv_context *c), (c)) \
	I(int, ibv_dealloc_pd, (struct sl_ibv_pd *p), (p)) \
	P(struct sl_ibv_mr *, ibv_reg_mr, (struct sl_ibv_pd *p, uintptr_t a, size_t n, int f), (p, a, n, f)) \
	I(int, ibv_dereg_mr, (struct sl_ibv_mr *m), (m)) \
	P(struct sl_ibv_comp_channel *, ibv_create_comp_channel, (struct sl_ibv_context *c), (c)) \
	I(int, ibv_destroy_comp_channel, (struct sl_ibv_comp_channel *c), (c)) \
	P(struct sl_ibv_cq *, ibv_create_cq, (struct sl_ibv_context *c, int n, void *x, struct sl_ibv_comp_channel *h, int v), (c, n, x, h, v)) \
	I(int, ibv_destroy_cq, (struct sl_ibv_cq *q), (q)) \
	I(int, ibv_get_cq_event, (struct sl_ibv_comp_channel *h, struct sl_ibv_cq **q, void **x), (h, q, x)) \
	V(void, ibv_ack_cq_events, (struct sl_ibv_cq *q, unsigned n), (q, n)) \
	I(int, ibv_modify_qp, (struct sl_ibv_qp *q, struct sl_ibv_qp_attr *a, int m), (q, a, m)) \
	I(int, ibv_destroy_qp, (struct sl_ibv_qp *q), (q))

#define SL_CM(P, I, V) \
	P(struct sl_ibv_context **, rdma_get_devices, (int *n), (n)) \
	P(struct sl_rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	V(void, rdma_destroy_event_channel, (struct sl_rdma_event_channel *h), (h)) \
	I(int, rdma_create_id, (struct sl_rdma_event_channel *h, struct sl_rdma_cm_id **i, void *x, int s), (h, i, x, s)) \
	I(int, rdma_destroy_id, (struct sl_rdma_cm_id *i), (i)) \
	I(int, rdma_migrate_id, (struct sl_rdma_cm_id *i, struct sl_rdma_event_channel *h), (i, h)) \
	I(int, rdma_set_option, (struct sl_rdma_cm_id *i, int l, int o, void *v, size_t n), (i, l, o, v, n)) \
	I(int, rdma_bind_addr, (struct sl_rdma_cm_id *i, struct sockaddr_storage *a), (i, a)) \
	I(int, rdma_resolve_addr, (struct sl_rdma_cm_id *i, struct sockaddr_storage *s, struct sockaddr_storage *d, int t), (i, s, d, t)) \
	I(int, rdma_resolve_route, (struct sl_rdma_cm_id *i, int t), (i, t)) \
	I(int, rdma_create_qp, (struct sl_rdma_cm_id *i, struct sl_ibv_pd *p, struct sl_ibv_qp_init_attr *a), (i, p, a)) \
	I(int, rdma_listen, (struct sl_rdma_cm_id *i, int n), (i, n)) \
	I(int, rdma_connect, (struct sl_rdma_cm_id *i, struct sl_rdma_conn_param *p), (i, p)) \
	I(int, rdma_accept, (struct sl_rdma_cm_id *i, struct sl_rdma_conn_param *p), (i, p)) \
	I(int, rdma_reject, (struct sl_rdma_cm_id *i, const void *d, uint8_t n), (i, d, n)) \
	I(int, rdma_notify, (struct sl_rdma_cm_id *i, int e), (i, e)) \
	I(int, rdma_disconnect, (struct sl_rdma_cm_id *i), (i)) \
	I(int, rdma_get_cm_event, (struct sl_rdma_event_channel *h, struct sl_rdma_cm_event **e), (h, e)) \
	I(int, rdma_ack_cm_event, (struct sl_rdma_cm_event *e), (e))

#define SL_DECLARE(result, name, params, args) result sl_##name params;
SL_VERBS(SL_DECLARE, SL_DECLARE, SL_DECLARE)
SL_CM(SL_DECLARE, SL_DECLARE, SL_DECLARE)

// sl_load opens both libraries. It returns 0, or -1 with the reason in why.
int sl_load(char *why, size_t size);
// sl_verbs_path returns the file that libibverbs was loaded from, or NULL.
const char *sl_verbs_path(void);
// sl_load_provider opens a library that makes itself known to libibverbs.
void sl_load_provider(const char *path);

// sl_connect is rdma_connect with signals held back. Soft-iWARP waits there for a TCP
// connect, and after any signal a second try finds its own port taken.
int sl_connect(struct sl_rdma_cm_id *id, struct sl_rdma_conn_param *param);

// sl_reg_mr_relaxed is ibv_reg_mr with relaxed ordering, if that is to be had.
struct sl_ibv_mr *sl_reg_mr_relaxed(struct sl_ibv_pd *pd, uintptr_t address, size_t size, int access);

// These two take addresses of C memory as integers, because cgo searches the Go
// heap for every pointer that is passed.
//
// sl_post posts either list or both, and returns 0 or a positive errno.
int sl_post(uintptr_t qp, uintptr_t recvs, uintptr_t sends);
int sl_poll(uintptr_t cq, int n, uintptr_t wcs);

int sl_arm(struct sl_ibv_cq *cq);
// sl_take_cq_event gets and acknowledges one event, and returns 0 if there was one.
int sl_take_cq_event(struct sl_ibv_comp_channel *channel);

struct sl_ibv_mw *sl_alloc_mw(struct sl_ibv_pd *pd);
int sl_dealloc_mw(struct sl_ibv_mw *mw);

#endif
