/* Runs a program as on gVisor's kernel, which ignores a program for steering among the sockets on a
 * port, and refuses MADV_POPULATE_READ and _WRITE, though not for an empty range. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_UNLESS(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)
#define SKIP_BELOW(value, count) BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, value, 0, count)

int main(int argc, char **argv)
{
	struct sock_filter filter[] = {
		LOAD(nr),
		SKIP_UNLESS(SYS_setsockopt, 5),
		LOAD(args[1]),
		SKIP_UNLESS(SOL_SOCKET, 3),
		LOAD(args[2]),
		SKIP_UNLESS(SO_ATTACH_REUSEPORT_CBPF, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0),
		LOAD(nr),
		SKIP_UNLESS(SYS_madvise, 5),
		LOAD(args[1]),
		SKIP_BELOW(1, 3),
		LOAD(args[2]),
		SKIP_BELOW(MADV_POPULATE_READ, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { sizeof filter / sizeof *filter, filter };
	if (argc > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0)
		execvp(argv[1], argv + 1);
	perror("as_gvisor");
	return 2;
}
