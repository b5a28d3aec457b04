// The part of shim.c that is about a device's ports and its removal.
//
//   event-T-P     the next read of an asynchronous event gets one of type T, about port P
//   detaching     every command to a device fails with EIO
//   cxgb4         the vendor is Chelsio, and a context keeps its file open apart from its descriptor
#include <sys/ioctl.h>
#include <sys/syscall.h>

static int hook_ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
	static const int made_up[][2] = {{IBV_EVENT_DEVICE_FATAL, 0}, {IBV_EVENT_PORT_ERR, 1}, {IBV_EVENT_PORT_ERR, 2}};
	for (size_t i = 0; i < sizeof made_up / sizeof *made_up; i++) {
		char quirk[32];
		snprintf(quirk, sizeof quirk, "event-%d-%d", made_up[i][0], made_up[i][1]);
		if (unlinkat(folder, quirk, 0) != 0) continue;
		*event = (struct ibv_async_event){.event_type = made_up[i][0], .element.port_num = made_up[i][1]};
		record("%s", quirk);
		return 0;
	}
	return REAL(ibv_get_async_event)(context, event);
}

int ioctl(int fd, unsigned long request, ...) {
	va_list args;
	va_start(args, request);
	void *arg = va_arg(args, void *);
	va_end(args);
	if (_IOC_TYPE(request) != 0x1b || !on("detaching")) return syscall(SYS_ioctl, fd, request, arg);
	record("refused");
	errno = EIO;
	return -1;
}

#define FREEING(name, type) \
	static int hook_##name(type *object) { \
		int rc = REAL(name)(object), saved = errno; \
		if (rc == 0) record("freed " #type); \
		errno = saved; \
		return rc; \
	}
FREEING(ibv_destroy_qp, struct ibv_qp)
FREEING(ibv_destroy_comp_channel, struct ibv_comp_channel) // which fails until its CQ is freed

int ibv_close_device(struct ibv_context *context) {
	int *held = &second_hold[context->cmd_fd % 1024];
	if (*held) close(*held);
	*held = 0;
	return REAL(ibv_close_device)(context);
}
