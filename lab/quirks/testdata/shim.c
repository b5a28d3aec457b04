// Preloaded, this gives Soft-RoCE the quirks of cards, and records what is asked of it.
//
// A quirk is on while the folder $QUIRKS has a file of its name:
//   card          the vendor is Mellanox, so Sluice takes a card's path
//   mana          the vendor is Microsoft, and the inline flag is ignored
//   efa           the vendor is Amazon, and the transport and link layer have no name
//   no-guid       the node GUID of rdma0 is 0
//   no-windows    windows are claimed, and cannot be allocated
//   interrupt     every other call fails with EINTR
//   unreachable   UNREACHABLE follows ESTABLISHED, as after a failed ARP
//   stale-read    the next send of the QP that read last repeats that READ
//   hold-rdmaN    opening that device waits for the quirk to end
//   hold-rtr      so does a dialer's move to RTR, which is inside rdma_get_cm_event
//   hold-error    and the move to the error state, with which a disconnect begins
//
// device_life.h has more.
//
// Each call of interest adds a line to $QUIRKS/calls.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

static int folder = -1, calls = -1;
static uint64_t rdma0_guid;
static ssize_t (*next_write)(int, const void *, size_t);
static void *(*next_dlvsym)(void *, const char *, const char *);

__attribute__((constructor)) static void start(void) {
	next_write = dlsym(RTLD_NEXT, "write");
	next_dlvsym = dlsym(RTLD_NEXT, "dlvsym");
	folder = open(getenv("QUIRKS"), O_PATH | O_CLOEXEC);
	calls = openat(folder, "calls", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
	FILE *f = fopen("/sys/class/infiniband/rdma0/node_guid", "re");
	if (!f) return;
	for (unsigned part; fscanf(f, "%x:", &part) == 1;) rdma0_guid = rdma0_guid << 16 | part;
	rdma0_guid = htobe64(rdma0_guid);
	fclose(f);
}

static bool on(const char *quirk) {
	int saved = errno;
	bool present = faccessat(folder, quirk, F_OK, 0) == 0;
	errno = saved;
	return present;
}

__attribute__((format(printf, 1, 2))) static void record(const char *format, ...) {
	char line[128];
	va_list args;
	va_start(args, format);
	int n = vsnprintf(line, sizeof line - 1, format, args);
	va_end(args);
	line[n] = '\n';
	next_write(calls, line, n + 1);
}

static void hold(const char *what) {
	char quirk[80];
	snprintf(quirk, sizeof quirk, "hold-%s", what);
	if (on(quirk)) record("held %s", what);
	while (on(quirk)) usleep(10000);
}

static bool interrupted(const char *call) {
	static __thread bool last;
	if (!on("interrupt")) return false;
	last = !last;
	if (last) {
		record("interrupted %s", call);
		errno = EINTR;
	}
	return last;
}

// librdmacm's handle finds the symbols of libibverbs too.
#define REAL(name) ({ \
	static __typeof__(name) *real; \
	if (!real) real = dlsym(dlopen("librdmacm.so.1", RTLD_NOW), #name); \
	real; \
})

// librdmacm learns an id's device from the kernel, by a write that names the answer's place.
ssize_t write(int fd, const void *data, size_t size) {
	// The kernel's header for these clashes with librdmacm's.
	enum { query_route = 5, query = 19, of_address = 0 };
	struct { uint32_t number; uint16_t in, out; uint64_t response; uint32_t id, option; } command;
	ssize_t n = next_write(fd, data, size);
	if (n != sizeof command) return n;
	memcpy(&command, data, sizeof command);
	bool address = command.number == query && command.option == of_address;
	if ((address || command.number == query_route) && on("no-guid")) {
		uint64_t *guid = (void *)(uintptr_t)command.response;
		if (*guid == rdma0_guid) *guid = 0;
	}
	return n;
}

// The provider's own operations, which are the same for every context.
static struct ibv_context_ops provider;

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
	record("alloc_mw");
	if (!on("no-windows")) return provider.alloc_mw(pd, type);
	errno = EOPNOTSUPP;
	return NULL;
}

static int dealloc_mw(struct ibv_mw *mw) {
	record("dealloc_mw");
	return provider.dealloc_mw(mw);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad) {
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; // guards last
	static struct { struct ibv_qp *qp; struct ibv_send_wr wr; struct ibv_sge sge; } last;
	bool mana = on("mana");
	pthread_mutex_lock(&mutex);
	for (struct ibv_send_wr *wr = list; wr; wr = wr->next) {
		if (mana) wr->send_flags &= ~IBV_SEND_INLINE;
		if (wr->opcode == IBV_WR_BIND_MW) record("bind");
		if (wr->opcode == IBV_WR_LOCAL_INV) record("invalidate");
		if (wr->opcode == IBV_WR_RDMA_READ) last.qp = qp, last.wr = *wr, last.sge = *wr->sg_list;
		if (wr->opcode == IBV_WR_SEND && qp == last.qp && unlinkat(folder, "stale-read", 0) == 0) {
			wr->opcode = IBV_WR_RDMA_READ;
			wr->send_flags = IBV_SEND_SIGNALED;
			wr->wr.rdma = last.wr.wr.rdma;
			*wr->sg_list = last.sge;
		}
	}
	pthread_mutex_unlock(&mutex);
	return provider.post_send(qp, list, bad);
}

static __thread bool reading_event;
static int second_hold[1024]; // on a context's file, by its descriptor

// These two are exported, because librdmacm calls them too.

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	record("open %s", device->name);
	hold(device->name);
	struct ibv_context *context = REAL(ibv_open_device)(device);
	if (!context) return NULL;
	if (on("efa")) device->transport_type = IBV_TRANSPORT_UNSPECIFIED;
	if (on("cxgb4")) second_hold[context->cmd_fd % 1024] = fcntl(context->cmd_fd, F_DUPFD_CLOEXEC, 3);
	provider = context->ops;
	context->ops.alloc_mw = alloc_mw;
	context->ops.dealloc_mw = dealloc_mw;
	context->ops.post_send = post_send;
	return context;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
	if (mask & IBV_QP_TIMEOUT) record("modify_qp timeout=%d retries=%d", attr->timeout, attr->retry_cnt);
	else record("modify_qp state=%d", attr->qp_state);
	if (attr->qp_state == IBV_QPS_RTR && reading_event) hold("rtr");
	if (attr->qp_state == IBV_QPS_ERR) hold("error");
	return REAL(ibv_modify_qp)(qp, attr, mask);
}

static int hook_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
	int rc = REAL(ibv_query_device)(context, attr);
	if (on("card")) attr->vendor_id = 0x02c9;
	if (on("mana")) attr->vendor_id = 0x1414;
	if (on("cxgb4")) attr->vendor_id = 0x1425;
	if (on("efa")) attr->vendor_id = 0x1d0f;
	if (on("no-guid") && attr->node_guid == rdma0_guid) attr->node_guid = 0;
	return rc;
}

static int hook_ibv_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr) {
	int rc = REAL(ibv_query_port)(context, port, (void *)attr);
	if (on("efa")) attr->link_layer = IBV_LINK_LAYER_UNSPECIFIED;
	return rc;
}

static struct ibv_mr *hook_ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t size, uint64_t iova, unsigned access) {
	if (interrupted("ibv_reg_mr")) return NULL;
	record("reg_mr %s %zu", access & IBV_ACCESS_RELAXED_ORDERING ? "relaxed" : "strict", size);
	return REAL(ibv_reg_mr_iova2)(pd, address, size, iova, access);
}

static struct ibv_mr *hook_ibv_reg_mr(struct ibv_pd *pd, void *address, size_t size, int access) {
	return hook_ibv_reg_mr_iova2(pd, address, size, (uintptr_t)address, access);
}

static int hook_ibv_dereg_mr(struct ibv_mr *mr) {
	record("dereg_mr %zu", mr->length);
	return REAL(ibv_dereg_mr)(mr);
}

static struct ibv_cq *hook_ibv_create_cq(struct ibv_context *context, int depth, void *user, struct ibv_comp_channel *channel, int vector) {
	record("create_cq vector=%d", vector);
	return REAL(ibv_create_cq)(context, depth, user, channel, vector);
}

// Sluice reads a channel until it is empty, so a made-up event needs no wake-up.
static struct rdma_cm_id *unreachable[1024]; // by the channel's descriptor
static struct rdma_cm_id made_up;

static int hook_rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event) {
	if (interrupted("rdma_get_cm_event")) return -1;
	struct rdma_cm_id **owed = &unreachable[channel->fd % 1024];
	if (*owed) {
		*event = malloc(sizeof **event);
		**event = (struct rdma_cm_event){.id = *owed, .listen_id = &made_up, .event = RDMA_CM_EVENT_UNREACHABLE, .status = -ETIMEDOUT};
		*owed = NULL;
		return 0;
	}
	reading_event = true;
	int rc = REAL(rdma_get_cm_event)(channel, event);
	reading_event = false;
	if (rc == 0 && (*event)->event == RDMA_CM_EVENT_ESTABLISHED && on("unreachable")) *owed = (*event)->id;
	return rc;
}

static int hook_rdma_ack_cm_event(struct rdma_cm_event *event) {
	if (event->listen_id != &made_up) return REAL(rdma_ack_cm_event)(event);
	record("unreachable");
	free(event);
	return 0;
}

// The id has the source as the kernel keeps it, which is where InfiniBand's route query looks.
static int hook_rdma_resolve_route(struct rdma_cm_id *id, int timeout) {
	if (interrupted("rdma_resolve_route")) return -1;
	if (id->route.addr.src_addr.sa_family == AF_INET6) record("route class=%u", be32toh(id->route.addr.src_sin6.sin6_flowinfo) >> 20);
	return REAL(rdma_resolve_route)(id, timeout);
}

#define INTERRUPTIBLE(name, params, args) \
	static int hook_##name params { return interrupted(#name) ? -1 : REAL(name) args; }
INTERRUPTIBLE(rdma_bind_addr, (struct rdma_cm_id *id, struct sockaddr *a), (id, a))
INTERRUPTIBLE(rdma_listen, (struct rdma_cm_id *id, int backlog), (id, backlog))
INTERRUPTIBLE(rdma_connect, (struct rdma_cm_id *id, struct rdma_conn_param *p), (id, p))
INTERRUPTIBLE(rdma_accept, (struct rdma_cm_id *id, struct rdma_conn_param *p), (id, p))

#include "device_life.h"

// Sluice looks each call up in the library's own handle, where a preloaded name does not count.
void *dlvsym(void *library, const char *name, const char *version) {
#define EXPORTED(call) if (!strcmp(name, #call)) return call;
#define HOOK(call) if (!strcmp(name, #call)) return hook_##call;
	EXPORTED(ibv_open_device) EXPORTED(ibv_close_device) EXPORTED(ibv_modify_qp)
	HOOK(ibv_query_device) HOOK(ibv_query_port) HOOK(ibv_create_cq)
	HOOK(ibv_reg_mr) HOOK(ibv_reg_mr_iova2) HOOK(ibv_dereg_mr)
	HOOK(rdma_get_cm_event) HOOK(rdma_ack_cm_event)
	HOOK(rdma_bind_addr) HOOK(rdma_listen) HOOK(rdma_resolve_route) HOOK(rdma_connect) HOOK(rdma_accept)
	HOOK(ibv_get_async_event) HOOK(ibv_destroy_qp) HOOK(ibv_destroy_comp_channel)
	return next_dlvsym(library, name, version);
}
