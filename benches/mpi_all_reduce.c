// Open MPI's side of the all-reduce benchmark. Usage: mpirun ... mpi_all_reduce BYTES REPEATS

#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int count = atoi(argv[1]) / sizeof(float), repeats = atoi(argv[2]);
    float *values = malloc(count * sizeof(float));
    double *seconds = malloc(repeats * sizeof(double));
    for (int repeat = 0; repeat < repeats; repeat++) {
        for (int at = 0; at < count; at++) values[at] = 1;
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        seconds[repeat] = MPI_Wtime() - start;
    }
    for (int at = 0; at < count; at++) assert(values[at] == ranks);
    qsort(seconds, repeats, sizeof(double), ascending);
    if (rank == 0) printf("result %.9f\n", seconds[repeats / 2]);
    return MPI_Finalize();
}
