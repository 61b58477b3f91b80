// An MPI program that knows nothing of ddpl.
#include <mpi.h>
#include <stdio.h>

int main(int count, char **words) {
    int rank, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d has %d\n", rank, sum);
    return MPI_Finalize();
}
