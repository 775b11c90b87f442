// What `shoal bench --json --ops OPS` measures and prints, through MPI. Its one argument is OPS.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kRounds = 7, kOps = 4, kSizes = 6 };
static const char* const kOpNames[kOps] = {"all_reduce", "all_gather", "reduce_scatter", "round_trip"};
static const int kSizeExponents[kSizes] = {3, 12, 16, 20, 24, 26};

static void round_trip(const float* input, float* output, int count, int rank, int ranks) {
  const int partner = rank ^ 1;
  if (partner >= ranks) return;
  if (rank % 2 == 0) MPI_Send(input, count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD);
  MPI_Recv(output, count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank % 2 == 1) MPI_Send(output, count, MPI_FLOAT, partner, 0, MPI_COMM_WORLD);
}

static void call_once(int op, const float* input, float* output, int block, int rank, int ranks) {
  switch (op) {
    case 0:
      MPI_Allreduce(MPI_IN_PLACE, output, block * ranks, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      break;
    case 1:
      MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
      break;
    case 2:
      MPI_Reduce_scatter_block(input, output, block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      break;
    default:
      round_trip(input, output, block * ranks, rank, ranks);
  }
}

static double median_microseconds(int op, int bytes, int rank, int ranks) {
  const int block = bytes / 4 < ranks ? 1 : bytes / 4 / ranks;
  const size_t full = (size_t)block * (size_t)ranks;
  int calls = (64 << 20) / bytes;
  if (calls < 2) calls = 2;
  if (calls > 2000) calls = 2000;
  float* input = malloc(full * sizeof(float));
  float* output = malloc(full * sizeof(float));
  if (input == NULL || output == NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  for (size_t i = 0; i < full; ++i) {
    input[i] = (float)(i % 251);
    ((volatile float*)output)[i] = 0;  // Really written, so that its pages exist before the clock starts.
  }

  double sorted[kRounds];
  for (int round = 0; round < kRounds; ++round) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double begin = MPI_Wtime();
    for (int call = 0; call < calls; ++call) call_once(op, input, output, block, rank, ranks);
    const double each = (MPI_Wtime() - begin) * 1e6 / calls;
    int place = round;
    for (; place > 0 && sorted[place - 1] > each; --place) sorted[place] = sorted[place - 1];
    sorted[place] = each;
  }
  free(input);
  free(output);
  return sorted[kRounds / 2];
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  char separator = '[';
  for (int cell = 0; cell < kSizes * kOps; ++cell) {
    if (argc > 1 && strstr(argv[1], kOpNames[cell % kOps]) == NULL) continue;
    const int bytes = 1 << kSizeExponents[cell / kOps];
    const double us = median_microseconds(cell % kOps, bytes, rank, ranks);
    if (rank != 0) continue;
    printf("%c{\"op\": \"%s\", \"bytes\": %d, \"us\": %f}\n", separator, kOpNames[cell % kOps], bytes, us);
    separator = ',';
  }
  if (rank == 0) puts("]");
  return MPI_Finalize();
}
