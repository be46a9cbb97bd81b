/* Allreduce and Broadcast, at sizes from eager to rendezvous, with every element checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST = 100000 };

static long mine[LONGEST], result[LONGEST];

static void expect(int is_right, const char *what, int count)
{
	if (!is_right) {
		fprintf(stderr, "%s of %d elements is wrong\n", what, count);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

int main(int argc, char **argv)
{
	int rank, ranks;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1, root = 0; count <= LONGEST; count *= 10, root = (root + 1) % ranks) {
		for (long i = 0; i < count; i++)
			mine[i] = (rank + 1) * (i + count);
		MPI_Allreduce(mine, result, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		MPI_Bcast(mine, count, MPI_LONG, root, MPI_COMM_WORLD);
		for (long i = 0; i < count; i++) {
			expect(result[i] == ranks * (ranks + 1) / 2 * (i + count), "Allreduce", count);
			expect(mine[i] == (root + 1) * (i + count), "Broadcast", count);
		}
	}
	MPI_Barrier(MPI_COMM_WORLD);
	/* The counters last only as long as the devices, so a command may read them now. */
	if (rank == 0) {
		fprintf(stderr, "right on %d ranks\n", ranks);
		if (argc > 1 && system(argv[1]) != 0)
			MPI_Abort(MPI_COMM_WORLD, 1);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	return MPI_Finalize();
}
