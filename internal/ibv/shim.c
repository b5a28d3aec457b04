//go:build linux && cgo

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include "shim.h"

// A handler that a C library installs without SA_RESTART interrupts the calls that wait.
#define SL_RETRY(result, name, params, args, interrupted) \
	static result (*p_##name) params; \
	result sl_##name params { \
		for (;;) { \
			errno = 0; \
			result r = p_##name args; \
			if (!(interrupted)) return r; \
		} \
	}
#define SL_POINTER(...) SL_RETRY(__VA_ARGS__, !r && errno == EINTR)
#define SL_INT(...) SL_RETRY(__VA_ARGS__, positive(r) == EINTR)
#define SL_VOID(result, name, params, args) \
	static void (*p_##name) params; \
	void sl_##name params { p_##name args; }

// Providers fail with an errno, a negated errno, or -1 with errno set.
static int positive(int rc) {
	if (rc == -1 && errno) return errno;
	return rc < 0 ? -rc : rc;
}

SL_VERBS(SL_POINTER, SL_INT, SL_VOID)
SL_CM(SL_POINTER, SL_INT, SL_VOID)

// rdma-core has had this one since version 28.
SL_POINTER(struct sl_ibv_mr *, ibv_reg_mr_iova2, (struct sl_ibv_pd *p, uintptr_t a, size_t n, uint64_t v, unsigned f), (p, a, n, v, f))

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
	SL_VERBS(SL_FIND, SL_FIND, SL_FIND)
	p_ibv_reg_mr_iova2 = find(lib, "ibv_reg_mr_iova2");
	if (!(lib = dlopen("librdmacm.so.1", RTLD_NOW))) goto fail;
	SL_CM(SL_FIND, SL_FIND, SL_FIND)
	return 0;
fail:;
	const char *reason = dlerror();
	snprintf(why, size, "%s", reason ? reason : "dlopen failed");
	return -1;
}

const char *sl_verbs_path(void) {
	Dl_info info;
	return dladdr(p_ibv_get_device_list, &info) ? info.dli_fname : NULL;
}

void sl_load_provider(const char *path) {
	dlopen(path, RTLD_NOW);
}

int sl_connect(struct sl_rdma_cm_id *id, struct sl_rdma_conn_param *param) {
	sigset_t most, before;
	sigfillset(&most);
	sigdelset(&most, SIGSEGV); // so that Go can still report a crash
	sigdelset(&most, SIGBUS);
	pthread_sigmask(SIG_BLOCK, &most, &before);
	int rc = sl_rdma_connect(id, param), saved = errno;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	errno = saved;
	return rc;
}

struct sl_ibv_mr *sl_reg_mr_relaxed(struct sl_ibv_pd *pd, uintptr_t address, size_t size, int access) {
	if (p_ibv_reg_mr_iova2) {
		struct sl_ibv_mr *mr = sl_ibv_reg_mr_iova2(pd, address, size, address, access | SL_IBV_ACCESS_RELAXED_ORDERING);
		// A driver should ignore the flag if it does not know it, but may refuse it.
		if (mr || (errno != EINVAL && errno != EOPNOTSUPP)) return mr;
	}
	return sl_ibv_reg_mr(pd, address, size, access);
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

struct sl_ibv_mw *sl_alloc_mw(struct sl_ibv_pd *pd) {
	if (!pd->context->alloc_mw) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return pd->context->alloc_mw(pd, SL_IBV_MW_TYPE_2);
}

int sl_dealloc_mw(struct sl_ibv_mw *mw) {
	return mw->context->dealloc_mw(mw);
}
