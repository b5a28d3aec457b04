// This stands in for a provider, built on the real headers.
#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>

// spread hands its arguments back, and returns how far the stack is from its alignment.
long spread(long *out, long a, long b, long c, long d) {
	_Alignas(16) char local;
	volatile uintptr_t address = (uintptr_t)&local;
	out[0] = a, out[1] = b, out[2] = c, out[3] = d;
	return address % 16;
}

int fail_with(int code) {
	errno = code;
	sched_yield();
	return -1;
}

static int interrupted(void) {
	static int calls;
	errno = EINTR;
	return ++calls % 3;
}

int interrupted_int(void) { return interrupted() ? -1 : 0; }
const char *interrupted_pointer(void) { return interrupted() ? NULL : ""; }

// result is what a post or an arm returns.
int result, send_calls;

static int outcome(void) {
	if (result == -1) errno = ENOMEM;
	return result;
}

static struct ibv_wc done[256];
static uint8_t head, tail;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	send_calls++;
	for (*bad = wr; wr; wr = wr->next) {
		if (wr->opcode != IBV_WR_LOCAL_INV && wr->imm_data) return EINVAL;
		if (wr->opcode == IBV_WR_SEND && (wr->wr.rdma.remote_addr || wr->wr.rdma.rkey)) return EINVAL;
		done[tail++] = (struct ibv_wc){.wr_id = wr->wr_id, .byte_len = wr->sg_list->length, .vendor_err = wr->opcode | wr->send_flags << 8};
	}
	return outcome();
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	for (*bad = wr; wr; wr = wr->next) done[tail++] = (struct ibv_wc){.wr_id = wr->wr_id, .byte_len = wr->sg_list->length};
	return outcome();
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out) {
	int n = 0;
	while (n < most && head != tail) out[n++] = done[head++];
	return n;
}

static int arm(struct ibv_cq *cq, int solicited) { return outcome(); }

static struct ibv_context context = {.ops = {.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq, .req_notify_cq = arm}};
struct ibv_qp qp = {.context = &context};
struct ibv_cq cq = {.context = &context};
