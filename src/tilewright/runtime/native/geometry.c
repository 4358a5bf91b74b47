/* Shapes, strides and overlap of arrays. */

#include "native.h"

#include <stdlib.h>

/* A formula is in prefix notation. The codes follow `Opcode` in runtime/formulas.py. */
enum { CONSTANT, VARIABLE, ADD, MULTIPLY, DIVIDE, REMAINDER, LEAST, GREATEST };

static int64_t combine(tw_formulas *formulas, int64_t operation) {
  int64_t left = tw_evaluate(formulas), right = tw_evaluate(formulas), result = 0;
  int64_t divisor = right > 1 ? right : 1;
  switch (operation) {
  case ADD:
    formulas->overflowed |= __builtin_add_overflow(left, right, &result);
    return result;
  case MULTIPLY:
    formulas->overflowed |= __builtin_mul_overflow(left, right, &result);
    return result;
  case DIVIDE:
    return left / divisor - (left % divisor < 0);
  case REMAINDER:
    return left % divisor + (left % divisor < 0 ? divisor : 0);
  case LEAST:
    return left < right ? left : right;
  default:
    return left > right ? left : right;
  }
}

static inline int64_t evaluate(tw_formulas *formulas) {
  int64_t operation = *formulas->next++;
  if (operation == CONSTANT) return *formulas->next++;
  return operation == VARIABLE ? formulas->variables[*formulas->next++] : combine(formulas, operation);
}

int64_t tw_evaluate(tw_formulas *formulas) { return evaluate(formulas); }

bool tw_read_sizes(PyObject *tuple, int64_t *sizes) {
  for (Py_ssize_t n = 0; n < PyTuple_Size(tuple); n++)
    if ((sizes[n] = PyLong_AsLongLong(PyTuple_GetItem(tuple, n))) == -1 && PyErr_Occurred()) return false;
  return true;
}

PyObject *tw_is_met(PyObject *Py_UNUSED(module), PyObject *args) {
  const int64_t *slack;
  Py_ssize_t length;
  PyObject *numbers;
  if (!PyArg_ParseTuple(args, "y#O!", &slack, &length, &PyTuple_Type, &numbers)) return NULL;
  int64_t sizes[PyTuple_Size(numbers) + 1];
  tw_formulas formulas = {slack, sizes, false};
  return tw_read_sizes(numbers, sizes) ? PyBool_FromLong(evaluate(&formulas) >= 0 && !formulas.overflowed) : NULL;
}

/* A stride counts only where it separates two elements. */
bool tw_has_geometry(PyArrayObject *array, tw_formulas *formulas) {
  if (PyArray_NDIM(array) != evaluate(formulas)) return false;
  bool empty = false, same_strides = true;
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
    int64_t extent = evaluate(formulas), stride = evaluate(formulas);
    if (PyArray_DIM(array, axis) != extent) return false;
    empty |= extent == 0;
    same_strides &= extent == 1 || PyArray_STRIDE(array, axis) == stride;
  }
  return (empty || same_strides) && !formulas->overflowed;
}

tw_span tw_span_of(PyArrayObject *array) {
  uintptr_t data = (uintptr_t)PyArray_DATA(array);
  tw_span span = {data, data + (uintptr_t)PyArray_ITEMSIZE(array)};
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
    if (PyArray_DIM(array, axis) == 0) return (tw_span){0, 0};
    int64_t reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    *(reach < 0 ? &span.start : &span.stop) += (uintptr_t)reach;
  }
  return span;
}

/* There is no overlap if each axis steps over all that the axes with shorter strides cover. */
bool tw_may_overlap_itself(PyArrayObject *array) {
  if (PyArray_FLAGS(array) & (NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_F_CONTIGUOUS)) return false;
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
    int64_t step = llabs(PyArray_STRIDE(array, axis)), covered = PyArray_ITEMSIZE(array);
    for (int other = 0; other < PyArray_NDIM(array); other++) {
      int64_t other_step = llabs(PyArray_STRIDE(array, other));
      if (other != axis && other_step <= step) covered += (PyArray_DIM(array, other) - 1) * other_step;
    }
    if (PyArray_DIM(array, axis) > 1 && step < covered) return true;
  }
  return false;
}
