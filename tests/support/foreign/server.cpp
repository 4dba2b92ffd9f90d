// Runs a native library's entry points on behalf of the tests, in a process that Python need not
// be able to join: one for another processor, or one under sanitizers. See client.py.
//
// Requests come on stdin and replies go to stdout. A number is an int64; a blob is a size and then
// that many bytes.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "api/entry.h"

namespace {

void Read(void* data, int64_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != static_cast<size_t>(bytes)) std::exit(0);
}

int64_t ReadNumber() {
  int64_t number;
  Read(&number, sizeof(number));
  return number;
}

std::string ReadBlob() {
  std::string blob(ReadNumber(), '\0');
  Read(blob.data(), blob.size());
  return blob;
}

void WriteBlob(const void* data, int64_t bytes) {
  std::fwrite(&bytes, sizeof(bytes), 1, stdout);
  std::fwrite(data, 1, bytes, stdout);
}

// Ends where the tensor ends, so that AddressSanitizer sees the first byte too many. `skew` keeps
// the alignment that the tensor had in the client.
struct Buffer {
  Buffer(int64_t skew, int64_t bytes) : bytes(bytes) {
    void* memory;
    if (posix_memalign(&memory, 64, skew + bytes) != 0) std::abort();
    allocation.reset(static_cast<char*>(memory));
    data = allocation.get() + skew;
  }

  std::unique_ptr<char, decltype(&std::free)> allocation{nullptr, std::free};
  char* data;
  int64_t bytes;
};

void* library;

template <class Function>
Function* Find(const std::string& name) {
  return reinterpret_cast<Function*>(dlsym(library, ("ascend_ops_" + name).c_str()));
}

int64_t Launch(const std::string& entry, const std::vector<int64_t>& args,
               const AscendOpsDevice& device, const std::vector<Buffer>& buffers) {
  std::vector<int64_t> words = {device.cube_cores, device.cores, device.l2_bytes, 0,
                                static_cast<int64_t>(buffers.size())};
  if (const auto begin = Find<void(const int64_t*, int (*)())>("sim_begin")) {
    for (const Buffer& buffer : buffers) {
      words.insert(words.end(), {buffer.data == device.workspace,
                                 reinterpret_cast<int64_t>(buffer.allocation.get()),
                                 reinterpret_cast<int64_t>(buffer.data), buffer.bytes, 0});
    }
    begin(words.data(), nullptr);
  }
  return Find<int64_t(const void*, const AscendOpsDevice*)>(entry)(args.data(), &device);
}

// Replies with an error message, empty on success, and then the buffers.
void Serve() {
  const std::string entry = ReadBlob(), isa = ReadBlob();
  AscendOpsDevice device;
  Read(&device, sizeof(device));
  std::vector<int64_t> args(ReadNumber());
  Read(args.data(), args.size() * sizeof(int64_t));
  std::vector<Buffer> buffers;
  const int64_t sent = ReadNumber();
  for (int64_t i = 0; i < sent; ++i) {
    const int64_t skew = ReadNumber(), bytes = ReadNumber();
    Read(buffers.emplace_back(skew, bytes).data, bytes);
    for (int64_t pointers = ReadNumber(); pointers; --pointers) {  // They arrive as offsets.
      args[ReadNumber()] += reinterpret_cast<int64_t>(buffers.back().data);
    }
  }

  if (!isa.empty()) {
    Find<int64_t(const char*)>("cpu_cap_isa")(isa.c_str());
    if (isa != Find<const char*()>("cpu_isa")()) std::abort();
  }
  if (const auto measure =
          Find<int64_t(const void*, const AscendOpsDevice*)>(entry + "_workspace")) {
    if (const int64_t bytes = measure(args.data(), &device)) {
      device.workspace = std::memset(buffers.emplace_back(0, bytes).data, 0xff, bytes);
    }
  }
  const int64_t status = Launch(entry, args, device, buffers);
  const std::string error = status == kDone ? "" : Find<const char*()>("last_error")();
  WriteBlob(error.data(), error.size());
  for (int64_t i = 0; i < sent; ++i) WriteBlob(buffers[i].data, buffers[i].bytes);
  std::fflush(stdout);
}

}  // namespace

int main(int, char** argv) {
  library = dlopen(argv[1], RTLD_NOW);
  if (library == nullptr) return std::fprintf(stderr, "%s\n", dlerror());
  for (;;) Serve();
}
