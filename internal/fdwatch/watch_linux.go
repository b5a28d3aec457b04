package fdwatch

import (
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Func is called once for each burst of new input, so input that it leaves
// unread raises no second call. hangup says that the other end has closed. A
// Func must not block, and a call may still begin just after Stop.
type Func func(hangup bool)

// A Watch is one watched descriptor.
type Watch struct {
	// epollFD stays open for as long as the watch lasts.
	fd, epollFD int
	id          int32
}

var (
	// mu guards the variables below.
	mu      sync.Mutex
	epoll   *os.File
	epollFD int
	// funcs is keyed by id and not by descriptor, whose number is reused at once.
	funcs  = map[int32]Func{}
	lastID int32
)

const onHangup = unix.EPOLLRDHUP | unix.EPOLLET

// Start watches fd, which stays the caller's.
func Start(fd int, f Func) (Watch, error) {
	mu.Lock()
	defer mu.Unlock()
	if epoll == nil {
		if err := open(); err != nil {
			return Watch{}, err
		}
	}
	lastID++
	for lastID == 0 || funcs[lastID] != nil {
		lastID++
	}
	ev := unix.EpollEvent{Events: onHangup | unix.EPOLLIN, Fd: lastID}
	if err := unix.EpollCtl(epollFD, unix.EPOLL_CTL_ADD, fd, &ev); err != nil {
		closeIfUnused()
		return Watch{}, os.NewSyscallError("epoll_ctl", err)
	}
	funcs[lastID] = f
	return Watch{fd, epollFD, lastID}, nil
}

// SetInput says whether input calls the Func, or only a hangup. It does nothing to a stopped Watch.
func (w *Watch) SetInput(on bool) error {
	if w.id == 0 {
		return nil
	}
	events := uint32(onHangup)
	if on {
		events |= unix.EPOLLIN
	}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(w.epollFD, unix.EPOLL_CTL_MOD, w.fd, &unix.EpollEvent{Events: events, Fd: w.id}))
}

// Stop ends the watch, and must come before the descriptor is closed. It does
// nothing to a zero or stopped Watch.
func (w *Watch) Stop() {
	if w.id == 0 {
		return
	}
	mu.Lock()
	defer mu.Unlock()
	_ = unix.EpollCtl(epollFD, unix.EPOLL_CTL_DEL, w.fd, nil) // fails only if it is gone already
	delete(funcs, w.id)
	*w = Watch{}
	closeIfUnused()
}

func open() error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	// os.NewFile hands only non-blocking descriptors to Go's poller.
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return os.NewSyscallError("fcntl", err)
	}
	file := os.NewFile(uintptr(fd), "epoll")
	// This fails if Go's poller had no room for the descriptor, and no watch would ever fire.
	if err := file.SetReadDeadline(time.Time{}); err != nil {
		_ = file.Close()
		return err
	}
	raw, _ := file.SyscallConn() // which fails only for a nil file
	epoll, epollFD = file, fd
	go serve(raw)
	return nil
}

func closeIfUnused() {
	if len(funcs) == 0 {
		// Close waits for serve, which may be the caller.
		go epoll.Close()
		epoll = nil
	}
}

func serve(raw syscall.RawConn) {
	events := make([]unix.EpollEvent, 128)
	// Read returns only when the file is closed.
	_ = raw.Read(func(fd uintptr) bool {
		for {
			n, err := unix.EpollWait(int(fd), events, 0)
			if err == unix.EINTR {
				continue
			}
			for _, ev := range events[:max(n, 0)] {
				mu.Lock()
				f := funcs[ev.Fd]
				mu.Unlock()
				if f != nil {
					f(ev.Events&(unix.EPOLLRDHUP|unix.EPOLLHUP|unix.EPOLLERR) != 0)
				}
			}
			if n < len(events) {
				return false
			}
		}
	})
}
