// The calls that Go makes. Each sl_X calls X in the library that sl_load opened.
#ifndef SLUICE_SHIM_H
#define SLUICE_SHIM_H

#include "abi.h"

// F(result, name, parameters, arguments)
#define SL_VERBS(F) \
	F(struct sl_ibv_device **, ibv_get_device_list, (int *n), (n)) \
	F(void, ibv_free_device_list, (struct sl_ibv_device **l), (l)) \
	F(struct sl_ibv_context *, ibv_open_device, (struct sl_ibv_device *d), (d)) \
	F(int, ibv_close_device, (struct sl_ibv_context *c), (c)) \
	F(int, ibv_query_device, (struct sl_ibv_context *c, struct sl_ibv_device_attr *a), (c, a)) \
	F(int, ibv_query_port, (struct sl_ibv_context *c, uint8_t n, struct sl_ibv_port_attr *a), (c, n, a)) \
	F(int, ibv_get_async_event, (struct sl_ibv_context *c, struct sl_ibv_async_event *e), (c, e)) \
	F(void, ibv_ack_async_event, (struct sl_ibv_async_event *e), (e)) \
	F(struct sl_ibv_pd *, ibv_alloc_pd, (struct sl_ibv_context *c), (c)) \
	F(struct sl_ibv_mr *, ibv_reg_mr, (struct sl_ibv_pd *p, uintptr_t a, size_t n, int f), (p, a, n, f)) \
	F(int, ibv_dereg_mr, (struct sl_ibv_mr *m), (m)) \
	F(struct sl_ibv_comp_channel *, ibv_create_comp_channel, (struct sl_ibv_context *c), (c)) \
	F(int, ibv_destroy_comp_channel, (struct sl_ibv_comp_channel *c), (c)) \
	F(struct sl_ibv_cq *, ibv_create_cq, (struct sl_ibv_context *c, int n, void *x, struct sl_ibv_comp_channel *h, int v), (c, n, x, h, v)) \
	F(int, ibv_destroy_cq, (struct sl_ibv_cq *q), (q)) \
	F(int, ibv_get_cq_event, (struct sl_ibv_comp_channel *h, struct sl_ibv_cq **q, void **x), (h, q, x)) \
	F(void, ibv_ack_cq_events, (struct sl_ibv_cq *q, unsigned n), (q, n)) \
	F(int, ibv_modify_qp, (struct sl_ibv_qp *q, struct sl_ibv_qp_attr *a, int m), (q, a, m)) \
	F(int, ibv_destroy_qp, (struct sl_ibv_qp *q), (q))

#define SL_CM(F) \
	F(struct sl_ibv_context **, rdma_get_devices, (int *n), (n)) \
	F(struct sl_rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	F(void, rdma_destroy_event_channel, (struct sl_rdma_event_channel *h), (h)) \
	F(int, rdma_create_id, (struct sl_rdma_event_channel *h, struct sl_rdma_cm_id **i, void *x, int s), (h, i, x, s)) \
	F(int, rdma_destroy_id, (struct sl_rdma_cm_id *i), (i)) \
	F(int, rdma_migrate_id, (struct sl_rdma_cm_id *i, struct sl_rdma_event_channel *h), (i, h)) \
	F(int, rdma_set_option, (struct sl_rdma_cm_id *i, int l, int o, void *v, size_t n), (i, l, o, v, n)) \
	F(int, rdma_bind_addr, (struct sl_rdma_cm_id *i, struct sockaddr_storage *a), (i, a)) \
	F(int, rdma_resolve_addr, (struct sl_rdma_cm_id *i, struct sockaddr_storage *s, struct sockaddr_storage *d, int t), (i, s, d, t)) \
	F(int, rdma_resolve_route, (struct sl_rdma_cm_id *i, int t), (i, t)) \
	F(int, rdma_create_qp, (struct sl_rdma_cm_id *i, struct sl_ibv_pd *p, struct sl_ibv_qp_init_attr *a), (i, p, a)) \
	F(int, rdma_listen, (struct sl_rdma_cm_id *i, int n), (i, n)) \
	F(int, rdma_connect, (struct sl_rdma_cm_id *i, struct sl_rdma_conn_param *p), (i, p)) \
	F(int, rdma_accept, (struct sl_rdma_cm_id *i, struct sl_rdma_conn_param *p), (i, p)) \
	F(int, rdma_reject, (struct sl_rdma_cm_id *i, const void *d, uint8_t n), (i, d, n)) \
	F(int, rdma_notify, (struct sl_rdma_cm_id *i, int e), (i, e)) \
	F(int, rdma_disconnect, (struct sl_rdma_cm_id *i), (i)) \
	F(int, rdma_get_cm_event, (struct sl_rdma_event_channel *h, struct sl_rdma_cm_event **e), (h, e)) \
	F(int, rdma_ack_cm_event, (struct sl_rdma_cm_event *e), (e))

#define SL_DECLARE(result, name, params, args) result sl_##name params;
SL_VERBS(SL_DECLARE)
SL_CM(SL_DECLARE)

// sl_load opens both libraries. It returns 0, or -1 with the reason in why.
int sl_load(char *why, size_t size);

// These two take addresses of C memory as integers, because cgo searches the Go
// heap for every pointer that is passed.
//
// sl_post posts either list or both, and returns 0 or a positive errno.
int sl_post(uintptr_t qp, uintptr_t recvs, uintptr_t sends);
int sl_poll(uintptr_t cq, int n, uintptr_t wcs);

int sl_arm(struct sl_ibv_cq *cq);
// sl_take_cq_event gets and acknowledges one event, and returns 0 if there was one.
int sl_take_cq_event(struct sl_ibv_comp_channel *channel);

int sl_has_mw(struct sl_ibv_context *context);
struct sl_ibv_mw *sl_alloc_mw(struct sl_ibv_pd *pd);
int sl_dealloc_mw(struct sl_ibv_mw *mw);

#endif
