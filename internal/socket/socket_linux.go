package socket

import (
	"cmp"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/limits"
	"github.com/sluice-rdma/sluice/internal/race"
)

// maxVectors is how many slices one writev takes, which is Linux's limit.
const maxVectors = 1024

// system passes arguments and results through fields, so that a call allocates no closure.
type system struct {
	raw syscall.RawConn
	fd  int

	in struct {
		p       []byte
		vectors []unix.Iovec
		n       int
		err     error
		// try and once make one system call, for the two methods of a RawConn.
		try  func(uintptr) bool
		once func(uintptr)
	}
	out struct {
		vectors []unix.Iovec
		n       int
		err     error
		try     func(uintptr) bool
		once    func(uintptr)
	}

	// marking guards expecting, and is held during each read. So no read that began before
	// ExpectMark can take the mark for data.
	marking   sync.Mutex
	expecting bool

	// sending guards failure, and is held during each send. The kernel reports a failure once, and
	// a read must not take what follows for an end in order.
	sending sync.Mutex
	failure error
}

// Init makes s the socket of tcp.
func (s *Socket) Init(tcp *net.TCPConn) {
	s.TCP = tcp
	s.raw, _ = tcp.SyscallConn() // which fails only for a nil connection
	_ = s.raw.Control(func(fd uintptr) { s.fd = int(fd) })
	s.in.try, s.in.once = s.tryRead, func(fd uintptr) { s.tryRead(fd) }
	s.out.try, s.out.once = s.tryWrite, func(fd uintptr) { s.tryWrite(fd) }
}

// FD returns the descriptor's number, which shows how full the process's table is.
func (s *Socket) FD() int { return s.fd }

// receive reads into p, or if that is nil, into the buffer.
func (s *Socket) receive(p []byte, wait bool) (n int, err error) {
	in := &s.in
	in.p = p
	if wait {
		err = s.raw.Read(in.try)
	} else {
		err = s.raw.Control(in.once)
	}
	in.p = nil
	if err != nil {
		return 0, Cause(err)
	}
	return in.n, in.err
}

func (s *Socket) tryRead(uintptr) bool {
	s.marking.Lock()
	defer s.marking.Unlock()
	in := &s.in
	if in.p == nil {
		in.n, in.err = s.fillWith(s.read)
	} else {
		in.n, in.err = s.read(in.p)
	}
	if in.err == io.EOF {
		s.sending.Lock()
		defer s.sending.Unlock()
		in.err = cmp.Or(s.failure, io.EOF)
	}
	return in.n > 0 || in.err != nil
}

// read returns nothing if nothing has arrived. The kernel ends a read before a mark, but one
// that starts there goes on past it. So it first waits for a byte, and then asks what that is.
func (s *Socket) read(p []byte) (int, error) {
	if s.expecting {
		if n, err := s.firstByte(p, unix.MSG_PEEK); n == 0 {
			return 0, err
		}
		if atMark, _ := unix.IoctlGetUint32(s.fd, unix.SIOCATMARK); atMark != 0 {
			s.expecting = false
			_, _ = s.firstByte(p, 0)
			return 0, ErrMark
		}
	}
	defer race.Received()
	if len(s.more) == 0 {
		n, err := syscall.Read(s.fd, p)
		return result(n, nil, err)
	}
	vectors, left := appendVector(s.in.vectors, p), s.limit-len(p)
	for i := 0; i < len(s.more) && left > 0; i++ {
		b := s.more[i][:min(len(s.more[i]), left)]
		vectors, left = appendVector(vectors, b), left-len(b)
	}
	n, _, errno := unix.Syscall(unix.SYS_READV, uintptr(s.fd), uintptr(unsafe.Pointer(&vectors[0])), uintptr(len(vectors)))
	clear(vectors)
	s.in.vectors = vectors[:0]
	if errno != 0 {
		return result(0, nil, errno)
	}
	return result(int(n), nil, nil)
}

// firstByte tries again while there is input. At a mark the kernel gives EAGAIN if any signal is
// pending, such as Go's for preemption, and no event would follow.
func (s *Socket) firstByte(p []byte, flags int) (int, error) {
	for {
		n, err := result(syscall.Recvfrom(s.fd, p[:1], flags))
		if n > 0 || err != nil || poll(uintptr(s.fd), unix.POLLIN)&unix.POLLIN == 0 {
			return n, err
		}
	}
}

func appendVector(vectors []unix.Iovec, b []byte) []unix.Iovec {
	if len(b) == 0 || len(vectors) == maxVectors {
		return vectors
	}
	v := unix.Iovec{Base: &b[0]}
	v.SetLen(len(b))
	return append(vectors, v)
}

func result(n int, _ syscall.Sockaddr, err error) (int, error) {
	switch {
	case err == unix.EAGAIN:
		return 0, nil
	case err != nil:
		return 0, os.NewSyscallError("read", err)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// Write gives the kernel what it will take of bufs, which hold at least one byte. Unless it may
// wait, that can be nothing.
func (s *Socket) Write(bufs [][]byte, wait bool) (n int, err error) {
	out := &s.out
	for _, b := range bufs {
		out.vectors = appendVector(out.vectors, b)
	}
	race.Sending()
	if wait {
		err = s.raw.Write(out.try)
	} else {
		err = s.raw.Control(out.once)
	}
	clear(out.vectors)
	out.vectors = out.vectors[:0]
	if err != nil {
		return 0, Cause(err)
	}
	return out.n, out.err
}

func (s *Socket) tryWrite(fd uintptr) bool {
	out := &s.out
	message := unix.Msghdr{Iov: &out.vectors[0]}
	message.SetIovlen(len(out.vectors))
	out.n, out.err = s.send(fd, &message, 0)
	return out.n > 0 || out.err != nil
}

// send returns nothing if the kernel has no room.
func (s *Socket) send(fd uintptr, message *unix.Msghdr, flags uintptr) (int, error) {
	s.sending.Lock()
	defer s.sending.Unlock()
	n, _, errno := unix.Syscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(message)), flags|unix.MSG_NOSIGNAL)
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN:
		return 0, nil
	case unix.EPIPE, unix.EFAULT, unix.ENOMEM, unix.ENOBUFS: // which are about this call alone
	default:
		s.failure = os.NewSyscallError("read", errno)
	}
	return 0, os.NewSyscallError("write", errno)
}

// control runs f unless the socket has been closed.
func (s *Socket) control(f func(fd int) error) (err error) {
	if closed := s.raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return Cause(closed)
	}
	return err
}

// ExpectMark has a read return ErrMark where the peer calls Mark. It may overlap a read.
func (s *Socket) ExpectMark() error {
	s.marking.Lock()
	defer s.marking.Unlock()
	s.expecting = true
	return s.control(func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_OOBINLINE, 1) })
}

// Mark sends one byte of urgent data, which only the socket's owner can do. The socket must be
// Drained: Linux can misplace the mark when it sends several segments before it again.
func (s *Socket) Mark() error {
	return s.control(func(fd int) error {
		n, err := s.send(uintptr(fd), &unix.Msghdr{Iov: &appendVector(nil, []byte{0})[0], Iovlen: 1}, unix.MSG_OOB)
		if n == 0 && err == nil {
			return unix.EAGAIN
		}
		return err
	})
}

// MarkArrived reports whether a mark has come and not been read, however many bytes are before it.
func (s *Socket) MarkArrived() bool { return s.has(unix.POLLPRI)&unix.POLLPRI != 0 }

// HungUp reports whether the peer has ended its output, or the connection has failed.
func (s *Socket) HungUp() bool { return s.has(unix.POLLRDHUP) != 0 }

// Idle reports whether the kernel has neither input nor its end.
func (s *Socket) Idle() bool { return s.has(unix.POLLIN) == 0 }

// Void reports whether the connection has failed, and left nothing to read.
func (s *Socket) Void() bool {
	unread := uint32(0)
	return s.has(0)&unix.POLLERR != 0 && s.control(func(fd int) (err error) {
		unread, err = unix.IoctlGetUint32(fd, unix.SIOCINQ)
		return err
	}) == nil && unread == 0
}

func (s *Socket) has(event int16) (events int16) {
	if s.raw.Control(func(fd uintptr) { events = poll(fd, event) }) != nil {
		return unix.POLLHUP
	}
	return events
}

func poll(fd uintptr, event int16) int16 {
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: event}}
	for {
		if _, err := unix.Poll(fds[:], 0); err != unix.EINTR {
			return fds[0].Revents
		}
	}
}

// Drained reports whether all that was written has been sent, and all but one segment, whose
// acknowledgement a peer may delay, has arrived. So it is for a connection that has failed.
func (s *Socket) Drained() (drained bool) {
	err := s.control(func(fd int) error {
		queued, _ := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
		drained = queued == 0
		if !drained {
			unsent, _ := unix.IoctlGetUint32(fd, unix.SIOCOUTQNSD)
			segment, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG)
			drained = unsent == 0 && int(queued) <= segment || poll(uintptr(fd), 0) != 0
		}
		return nil
	})
	return drained || err != nil
}

// Widen lets the kernel take more, although the peer reads nothing. It ends the kernel's own
// tuning of the buffer, so it is for the last bytes of a stream.
func (s *Socket) Widen(more int) {
	_ = s.control(func(fd int) error {
		// The kernel doubles a request for its own needs, after lowering it to net.core.wmem_max.
		size, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
		if size < 2*maxSendBuffer() {
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size+more)
		}
		return nil
	})
}

func maxSendBuffer() int { return int(limits.Number("/proc/sys/net/core/wmem_max", 208<<10)) }

// A Watch calls a function when a socket has news, with no goroutine of its own. The zero
// value watches nothing. It must be set to nothing before the socket is closed.
type Watch struct{ watch fdwatch.Watch }

// Set has f told of each burst of input, of the end of the input, or of neither.
func (w *Watch) Set(s *Socket, input, end bool, f func(hangup bool)) (err error) {
	if !input && !end {
		w.watch.Stop()
		return nil
	}
	if w.watch == (fdwatch.Watch{}) {
		w.watch, err = fdwatch.Start(s.fd, f)
		if err != nil {
			return err
		}
	}
	return w.watch.SetInput(input)
}
