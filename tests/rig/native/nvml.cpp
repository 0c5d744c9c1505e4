// The few NVML calls that fitserve makes, over the simulated cards. It lists them backwards, as NVML's order is its own.

#include "accounts.h"

#include <cstdio>

namespace {

constexpr int NOT_FOUND = 6;

std::vector<Account> cards = all_accounts();

struct PciInfo {
    char     legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char     bus_id[32];
};

struct Memory {
    unsigned long long total, free, used;
};

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) { return 0; }

int nvmlDeviceGetCount_v2(unsigned * count) { return *count = cards.size(), 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void ** card) { return *card = &cards[cards.size() - 1 - index], 0; }

int nvmlDeviceGetName(void *, char * name, unsigned size) { return std::snprintf(name, size, "Simulated CUDA GPU"), 0; }

int nvmlDeviceGetPciInfo_v3(void * card, PciInfo * about) {
    return std::snprintf(about->bus_id, 32, "00000000:%02X:00.0", static_cast<Account *>(card)->index + 1), 0;
}

int nvmlDeviceGetMemoryInfo(void * handle, Memory * memory) {
    const Account & card = *static_cast<Account *>(handle);
    const size_t    free = card.reported_free();
    return *memory = {card.capacity, free, card.capacity - free}, 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char * bus_id, void ** card) {
    unsigned bus = 0;
    std::sscanf(bus_id, "%*x:%x", &bus);
    return bus >= 1 && bus <= cards.size() ? (*card = &cards[bus - 1], 0) : NOT_FOUND;
}

int nvmlDeviceGetMaxClockInfo(void *, unsigned, unsigned * megahertz) { return *megahertz = 10000, 0; }

// The file SIM0.bus holds the first card's width. Without it, the card has no rating.
int nvmlDeviceGetMemoryBusWidth(void * card, unsigned * bits) {
    return *bits = file_number(state_dir / (static_cast<Account *>(card)->name + ".bus")), 0;
}

}  // extern "C"
