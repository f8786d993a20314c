// Runs one op that under_qemu.py wrote to a file: its Args, then its tensors, with offsets in place of pointers.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../../../kernels/cpu/csrc/runtime/library.cpp"

// The arguments are the instruction set, the file, and where in Args each pointer is.
int main(int count, char** arguments) {
    const int file = open(arguments[2], O_RDWR);
    void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int i = 3; i < count; ++i) static_cast<uintptr_t*>(memory)[atoi(arguments[i]) / 8] += uintptr_t(memory);
    const Args* op = static_cast<Args*>(memory);
    Runtime* runtime = llamita_create(arguments[1], 3);
    std::vector<uint8_t> scratch(llamita_scratch_bytes(runtime, op));
    llamita_run(runtime, op, 1, scratch.data(), nullptr);
    llamita_destroy(runtime);
}
