/* A job with a known need: work MIB [PEERS]. It holds that much memory for a few seconds, and prints a sum.
 *
 * With PEERS, that many copies must hold theirs at the same time. With $CHECKPOINT, it works for longer than a limit
 * of a minute can last, and goes on from that file. Built with -DMPI, its sum depends on the number of ranks.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#ifdef MPI
#include <mpi.h>
#endif

enum { HOLD_S = 3, CHAIN_S = 90, PATIENCE_S = 90 };

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Only a share of a core, so that many jobs fit on a small machine. */
static void work_for(double length_s, double share) {
    for (double end_s = seconds(CLOCK_MONOTONIC) + length_s; seconds(CLOCK_MONOTONIC) < end_s; usleep(90000))
        for (double until_s = seconds(CLOCK_THREAD_CPUTIME_ID) + share / 10; seconds(CLOCK_THREAD_CPUTIME_ID) < until_s;) {}
}

/* Adds to the count that a file keeps as its length, and returns the count. */
static long counted(const char *name, int more) {
    int file = open(name, O_WRONLY | O_CREAT | O_APPEND, 0644);
    if (write(file, ".", more) != more) exit(2);
    long count = lseek(file, 0, SEEK_END);
    close(file);
    return count;
}

/* The chain's progress goes by the clock, so that a busy machine does not make it longer. */
static long age_s(const char *checkpoint) {
    struct stat made;
    counted(checkpoint, 0);
    return stat(checkpoint, &made) ? 0 : time(NULL) - made.st_mtime;
}

static void meet(int peers) {
    char name[64];
    snprintf(name, sizeof name, "peers-%s", getenv("SLURM_JOB_ID"));
    counted(name, 1);
    for (int waited_s = 0; counted(name, 0) < peers; waited_s++) {
        if (waited_s == PATIENCE_S) exit(3);
        work_for(1, 0.07);
    }
}

int main(int argc, char **argv) {
    int rank = 0, ranks = 1;
#ifdef MPI
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
#endif
    const char *first = getenv("FIRST_RANK_MIB"), *checkpoint = getenv("CHECKPOINT");
    long bytes = atol(first && !rank ? first : argv[1]) << 20, sum = 0;
    char *memory = memset(malloc(bytes), rank + 1, bytes);
    if (argc > 2) meet(atoi(argv[2]));
#ifdef MPI
    MPI_Barrier(MPI_COMM_WORLD);
#endif
    work_for(HOLD_S, 0.07);
    if (checkpoint) work_for(CHAIN_S - age_s(checkpoint), 0.2);
#pragma omp parallel for reduction(+ : sum)
    for (long at = 0; at < bytes; at += 4096) sum += memory[at];
#ifdef MPI
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
#endif
    if (!rank) printf("result: %ld from %d ranks\n", sum, ranks);
}
