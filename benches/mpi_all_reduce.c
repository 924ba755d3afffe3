/* Open MPI's in-place f32 sum of argv[1] bytes, timed as collective_ranks.py does. Prints the seconds. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 7 };

static double timed(float *data, int count, int times) {
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (int i = 0; i < times; i++) MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds = (seconds + MPI_Wtime()) / times;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) { return *(const double *)a > *(const double *)b ? 1 : -1; }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, count = atoi(argv[1]) / sizeof(float);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    float *data = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) data[i] = 1;
    timed(data, count, 2);
    int times = 0.025 / timed(data, count, 2) + 1;
    double batches[BATCHES];
    for (int i = 0; i < BATCHES; i++) batches[i] = timed(data, count, times);
    qsort(batches, BATCHES, sizeof(double), ascending);
    if (rank == 0) printf("%g\n", batches[BATCHES / 2]);
    return MPI_Finalize();
}
