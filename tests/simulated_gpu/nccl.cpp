// NCCL between processes of one machine, at the worst that its manual allows: a send ends only once it is received,
// and a process's operations run one after another in the order of their launch, whatever their communicators.
// Only those of one group make progress together, and two communicators may never run at once. A message is a file.
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>

#include "simulator.h"

struct ncclComm {
  std::string id;
  int rank;
  int size;
  std::map<std::pair<int, int>, int64_t> messages;  // so far, by sender and receiver
  std::set<std::string> used;                       // the kinds of transfer that have taken their buffers

  std::string next_message(int from, int to) {
    return fmt::format("{}/{}-{}-{}-{}", simulated::settings().folder, id, from, to, messages[{from, to}]++);
  }
};

namespace simulated {
namespace {

namespace fs = std::filesystem;

constexpr double kBytesPerMicrosecond = 10e3;  // PCIe

struct Launches {
  int group_depth = 0;
  std::vector<Job> jobs;  // of the open group
  cudaStream_t stream = nullptr;
  size_t bytes = 0;
  cudaEvent_t last = nullptr;      // the end of the latest launch
  const ncclComm* comm = nullptr;  // of the latest operation
  int64_t begun = 0;               // operations
  int64_t ended = 0;
};

Launches& launches() {
  static auto& only = *new Launches;
  return only;
}

size_t element_size(ncclDataType_t type) {
  if (type == ncclInt8 || type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  return type == ncclInt64 || type == ncclUint64 || type == ncclFloat64 ? 8 : 4;
}

// Without computing, a message has a size and no content.
Job sending(const void* data, size_t bytes, const std::string& file) {
  return [=, posted = false]() mutable {
    if (posted) return !fs::exists(file);
    std::ofstream(file + ".part").write(static_cast<const char*>(data), settings().computes ? bytes : 0);
    fs::resize_file(file + ".part", bytes);
    fs::rename(file + ".part", file);
    posted = true;
    return false;
  };
}

Job receiving(void* data, size_t bytes, const std::string& file) {
  return [=] {
    if (!fs::exists(file)) return false;
    if (fs::file_size(file) != bytes) violation("NCCL: the two ends of a transfer differ in size");
    if (settings().computes) std::ifstream(file).read(static_cast<char*>(data), bytes);
    return fs::remove(file);
  };
}

// Done when all are.
Job together(std::vector<Job> jobs) {
  return [jobs = std::move(jobs)]() mutable {
    for (auto job = jobs.begin(); job != jobs.end();) job = (*job)() ? jobs.erase(job) : job + 1;
    return jobs.empty();
  };
}

Job gathering(const void* part, char* whole, size_t bytes, ncclComm& comm) {
  std::vector<Job> jobs;
  for (int peer = 0; peer < comm.size; ++peer) {
    const std::string outgoing = comm.next_message(comm.rank, peer);
    const std::string incoming = peer == comm.rank ? outgoing : comm.next_message(peer, comm.rank);
    jobs.push_back(sending(part, bytes, outgoing));
    jobs.push_back(receiving(whole + (peer * bytes), bytes, incoming));
  }
  return together(std::move(jobs));
}

// In the order of the ranks, so that all get the same bits.
template <typename T>
void sum_parts(const std::vector<char>& parts, size_t count, void* out) {
  const auto* values = reinterpret_cast<const T*>(parts.data());
  for (size_t i = 0; i < count; ++i) {
    T total = 0;
    for (size_t at = i; at < parts.size() / sizeof(T); at += count) total += values[at];
    static_cast<T*>(out)[i] = total;
  }
}

// As with NCCL's connections at run time, each kind of transfer takes its buffers when it is first used.
ncclResult_t submit(const std::string& kind, ncclComm& comm, const void* data, size_t bytes, cudaStream_t stream,
                    Job job) {
  if (!on_device(data, bytes)) {
    violation("NCCL: a buffer is not in device memory");
    return ncclInvalidArgument;
  }
  if (comm.used.insert(kind).second && !take_library_memory(settings().nccl_bytes)) return ncclUnhandledCudaError;
  if (std::exchange(launches().comm, &comm) != &comm) {
    enqueue(stream, [earlier = launches().begun] {
      if (launches().ended < earlier) violation("NCCL: nothing orders the operations of two communicators");
      return true;
    });
  }
  ++launches().begun;
  ncclGroupStart();
  launches().jobs.emplace_back([job = std::move(job)] {
    const bool done = job();
    launches().ended += done ? 1 : 0;
    return done;
  });
  launches().stream = stream;
  launches().bytes += bytes;
  return ncclGroupEnd();
}

}  // namespace
}  // namespace simulated

using namespace simulated;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  static int made = 0;
  *uniqueId = {};
  fmt::format_to(uniqueId->internal, "nccl{}.{}", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* /*config*/) {
  count("communicators");
  *comm = new ncclComm{commId.internal, rank, nranks};
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t /*comm*/) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* asyncError) { return *asyncError = ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++launches().group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  auto& [group_depth, jobs, stream, bytes, last, comm, begun, ended] = launches();
  if (--group_depth > 0 || jobs.empty()) return ncclSuccess;
  if (last == nullptr) cudaEventCreateWithFlags(&last, 0);
  cudaStreamWaitEvent(stream, last, 0);
  launch(stream, {}, 20 + (static_cast<double>(std::exchange(bytes, 0)) / kBytesPerMicrosecond));
  enqueue(stream, together(std::exchange(jobs, {})));
  return cudaEventRecord(last, stream) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * element_size(datatype);
  return submit(fmt::format("send to {}", peer), *comm, sendbuff, bytes, stream,
                sending(sendbuff, has_fault("send") ? 0 : bytes, comm->next_message(comm->rank, peer)));
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * element_size(datatype);
  return submit(fmt::format("receive from {}", peer), *comm, recvbuff, bytes, stream,
                receiving(recvbuff, has_fault("send") ? 0 : bytes, comm->next_message(peer, comm->rank)));
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = sendcount * element_size(datatype);
  return submit("all-gather", *comm, recvbuff, bytes * comm->size, stream,
                gathering(sendbuff, static_cast<char*>(recvbuff), has_fault("all-gather") ? bytes / 2 : bytes, *comm));
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum || (datatype != ncclFloat32 && datatype != ncclFloat64 && datatype != ncclInt32)) {
    violation("NCCL: only sums of float32, float64 and int32 are simulated");
    return ncclInvalidArgument;
  }
  const size_t bytes = count * element_size(datatype);
  const auto parts = std::make_shared<std::vector<char>>(settings().computes ? bytes * comm->size : 0);
  auto sum = datatype == ncclFloat32 ? sum_parts<float> : sum_parts<double>;
  if (datatype == ncclInt32) sum = sum_parts<int32_t>;
  return submit("all-reduce", *comm, recvbuff, bytes, stream,
                [=, gather = gathering(sendbuff, parts->data(), bytes, *comm)] {
                  if (!gather()) return false;
                  if (settings().computes) sum(*parts, count, recvbuff);
                  return true;
                });
}
