package hostaddr

import "golang.org/x/sys/unix"

// A Watch notices changes to the host's links and addresses, for the price of one system
// call. The zero value is ready, and opens its socket when it is first asked.
type Watch struct {
	fd   int
	open bool
}

// Changed reports whether anything may have changed since the last call.
func (w *Watch) Changed() bool {
	if !w.open {
		w.start()
		return true
	}
	// What the messages say does not matter, and ENOBUFS stands for some that were lost.
	var scrap [1]byte
	for changed := false; ; changed = true {
		_, err := unix.Read(w.fd, scrap[:])
		if err != nil && err != unix.ENOBUFS {
			return changed
		}
	}
}

func (w *Watch) start() {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return
	}
	w.fd, w.open = fd, true
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		w.Close()
	}
}

// Close frees the socket.
func (w *Watch) Close() {
	if w.open {
		_ = unix.Close(w.fd)
	}
	w.open = false
}
