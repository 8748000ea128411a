/* A plain step of row-wise Adagrad by 64-bit key, and nothing else.
 *
 * It has no locks, no misses and no check of the gradients. Every key has a row of 64 values, and
 * all bags have one length. yardstick.py owns the memory. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { DIM = 64, BLOCKS = DIM / 8 };
typedef float Block __attribute__((vector_size(32), aligned(4)));
typedef struct { Block of[BLOCKS]; } Row;
typedef struct { int64_t key; int32_t taken_row, is_dirty; } Cell; /* taken_row is 1 + the row */

typedef struct {
    Cell *cells;
    Row *rows;
    float *squares;
    int64_t cell_bits;
    /* Scratch. A batch's distinct keys are numbered as they appear. */
    int64_t *distinct;
    int32_t *seen, *number_of, *row_of, *cuts, *bag_of;
    int64_t seen_bits;
} Table;

static inline uint64_t place(int64_t key, int bits) {
    uint64_t mixed = key * 0x5851F42D4C957F2Du;
    return (mixed ^ mixed >> 32) * 0x369DEA0F31A53F85u >> (64 - bits);
}

static inline void ask_for(const Row *row) {
    for (unsigned byte = 0; byte < sizeof *row; byte += 64) __builtin_prefetch((char *)row + byte, 0, 2);
}

static inline void add(Row *total, const Row *term) {
    for (int b = 0; b < BLOCKS; b++) total->of[b] += term->of[b];
}

void fill(Table t, const int64_t *keys, int size) {
    for (int row = 0; row < size; row++) {
        uint64_t at = place(keys[row], t.cell_bits);
        while (t.cells[at].taken_row) at = (at + 1) % (1ul << t.cell_bits);
        t.cells[at].key = keys[row], t.cells[at].taken_row = row + 1;
    }
}

static int number_keys(Table t, const int64_t *keys, int size) {
    int count = 0;
    memset(t.seen, 0, 4ul << t.seen_bits);
    for (int i = 0; i < size; i++) {
        uint64_t at = place(keys[i], t.seen_bits);
        for (; t.seen[at]; at = (at + 1) % (1ul << t.seen_bits))
            if (t.distinct[t.seen[at] - 1] == keys[i]) break;
        if (!t.seen[at]) t.distinct[count] = keys[i], t.seen[at] = ++count;
        t.number_of[i] = t.seen[at] - 1;
    }
    return count;
}

static void find_rows(Table t, int count) {
    for (int n = 0; n < count; n++) {
        if (n + 32 < count) __builtin_prefetch(&t.cells[place(t.distinct[n + 32], t.cell_bits)], 1);
        uint64_t at = place(t.distinct[n], t.cell_bits);
        while (t.cells[at].key != t.distinct[n]) at = (at + 1) % (1ul << t.cell_bits);
        t.cells[at].is_dirty = 1, t.row_of[n] = t.cells[at].taken_row - 1;
    }
}

static void pool(Table t, int size, int length, Row *pooled) {
    for (int i = 0; i < size; pooled++) {
        Row total = {0};
        for (int end = i + length; i < end; i++) {
            if (i + 24 < size) ask_for(&t.rows[t.row_of[t.number_of[i + 24]]]);
            add(&total, &t.rows[t.row_of[t.number_of[i]]]);
        }
        *pooled = total;
    }
}

/* Key n ends up with the bags bag_of[cuts[n]] to bag_of[cuts[n + 1] - 1], in input order. */
static void list_bags(Table t, int size, int length, int count) {
    int32_t *next = t.cuts + 1;
    memset(t.cuts, 0, 4ul * (count + 1));
    for (int i = 0; i < size; i++) next[t.number_of[i]]++;
    for (int n = 0, before = 0; n < count; n++) before += next[n], next[n] = before - next[n];
    for (int i = 0, bag = 0; i < size; bag++)
        for (int end = i + length; i < end; i++) t.bag_of[next[t.number_of[i]]++] = bag;
}

/* Backwards, since the rows that were pooled last may still be in the CPU's caches. */
static void update(Table t, int count, const Row *gradients, float rate) {
    for (int n = count; n--;) {
        if (n >= 12) {
            ask_for(&t.rows[t.row_of[n - 12]]);
            __builtin_prefetch(&t.squares[t.row_of[n - 12]], 1, 2);
            ask_for(&gradients[t.bag_of[t.cuts[n - 11] - 1]]);
        }
        Row total = {0}, *row = &t.rows[t.row_of[n]];
        for (int i = t.cuts[n], end = t.cuts[n + 1]; i < end; i++) {
            if (i + 8 < end) ask_for(&gradients[t.bag_of[i + 8]]);
            add(&total, &gradients[t.bag_of[i]]);
        }
        Block s = {0};
        for (int b = 0; b < BLOCKS; b++) s += total.of[b] * total.of[b];
        float mean = (((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]))) / DIM;
        float scale = rate / (sqrtf(t.squares[t.row_of[n]] += mean) + 1e-8f);
        for (int b = 0; b < BLOCKS; b++) row->of[b] -= scale * total.of[b];
    }
}

void step(Table t, const int64_t *keys, int size, int length, Row *pooled, const Row *gradients, float rate) {
    int count = number_keys(t, keys, size);
    find_rows(t, count);
    pool(t, size, length, pooled);
    list_bags(t, size, length, count);
    update(t, count, gradients, rate);
}
