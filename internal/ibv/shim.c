//go:build linux && cgo

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

#include "shim.h"

#define SL_DEFINE(result, name, params, args) \
	static result (*p_##name) params; \
	result sl_##name params { return p_##name args; }
SL_VERBS(SL_DEFINE)
SL_CM(SL_DEFINE)

// Many verbs also exist in version 1.0, with other structs.
static void *find(void *lib, const char *name) {
#ifdef __GLIBC__
	void *p = dlvsym(lib, name, "IBVERBS_1.1");
	if (p) return p;
#endif
	return dlsym(lib, name);
}

int sl_load(char *why, size_t size) {
	void *lib;
#define SL_FIND(result, name, params, args) if (!(p_##name = find(lib, #name))) goto fail;
	if (!(lib = dlopen("libibverbs.so.1", RTLD_NOW))) goto fail;
	SL_VERBS(SL_FIND)
	if (!(lib = dlopen("librdmacm.so.1", RTLD_NOW))) goto fail;
	SL_CM(SL_FIND)
	return 0;
fail:;
	const char *reason = dlerror();
	snprintf(why, size, "%s", reason ? reason : "dlopen failed");
	return -1;
}

// Providers fail with an errno, a negated errno, or -1 with errno set.
static int positive(int rc) {
	if (rc == -1 && errno) return errno;
	return rc < 0 ? -rc : rc;
}

int sl_post(uintptr_t address, uintptr_t recvs, uintptr_t sends) {
	struct sl_ibv_qp *qp = (void *)address;
	struct sl_ibv_recv_wr *bad_recv;
	struct sl_ibv_send_wr *bad_send;
	int rc = errno = 0;
	if (recvs) rc = qp->context->post_recv(qp, (void *)recvs, &bad_recv);
	if (sends && !rc) rc = qp->context->post_send(qp, (void *)sends, &bad_send);
	return positive(rc);
}

int sl_poll(uintptr_t address, int n, uintptr_t wcs) {
	struct sl_ibv_cq *cq = (void *)address;
	return cq->context->poll_cq(cq, n, (void *)wcs);
}

int sl_arm(struct sl_ibv_cq *cq) {
	errno = 0;
	return positive(cq->context->req_notify_cq(cq, 0));
}

int sl_take_cq_event(struct sl_ibv_comp_channel *channel) {
	struct sl_ibv_cq *cq;
	void *context;
	if (sl_ibv_get_cq_event(channel, &cq, &context)) return -1;
	sl_ibv_ack_cq_events(cq, 1);
	return 0;
}

int sl_has_mw(struct sl_ibv_context *context) {
	return context->alloc_mw != NULL;
}

struct sl_ibv_mw *sl_alloc_mw(struct sl_ibv_pd *pd) {
	if (!sl_has_mw(pd->context)) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return pd->context->alloc_mw(pd, SL_IBV_MW_TYPE_2);
}

int sl_dealloc_mw(struct sl_ibv_mw *mw) {
	return mw->context->dealloc_mw(mw);
}
